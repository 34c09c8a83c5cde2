"""Provides the `queue` command. Only click is imported up front, so that `--help` is instant."""

import atexit
import gc

from queued.cli.root import main

__all__ = ["main"]


def run() -> None:
    """Run the command, with little garbage collection.

    Most of a command's time goes on imports, which leave no garbage to collect.
    """
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    main()
