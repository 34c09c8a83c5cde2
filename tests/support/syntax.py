"""Parses Python source for the tests that check how the package is written."""

import ast
import gc


def parse(source):
    """Do as `ast.parse`, with the garbage collector paused.

    An earlier test's garbage may print a traceback when it is collected, which parses too. Some
    releases of Python 3.11 raise SystemError in a parse that another has interrupted (gh-106905).
    """
    gc.disable()
    try:
        return ast.parse(source)
    finally:
        gc.enable()
