"""Lets pydantic read `typing.TypedDict` on every supported version of Python."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_switch = threading.RLock()


@contextmanager
def accepting_typeddict() -> Iterator[None]:
    """Make pydantic accept typing.TypedDict before Python 3.12. It has no public switch for this.

    It refuses because it cannot see the base classes there, but only their settings are lost.
    """
    if sys.version_info >= (3, 12):
        yield
        return
    from pydantic._internal import _generate_schema as schemas

    with _switch:
        before = getattr(schemas, "_SUPPORTS_TYPEDDICT", True)
        schemas._SUPPORTS_TYPEDDICT = True
        try:
            yield
        finally:
            schemas._SUPPORTS_TYPEDDICT = before
