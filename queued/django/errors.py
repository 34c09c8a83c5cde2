"""Makes a database error both queued's and Django's, so that a handler of either catches it."""

from functools import cache
from typing import Any

from django import db

from queued.errors import DatabaseError, Refused


def as_djangos_too(error: DatabaseError, cause: BaseException | None) -> DatabaseError:
    """Give an error the class and the arguments that Django would give the driver's, `cause`."""
    if isinstance(error, db.Error):
        return error
    # Django and the drivers both name their classes as PEP 249 does.
    names = (kind.__name__ for kind in type(cause).__mro__)
    usual = db.DatabaseError if isinstance(error, Refused) else db.OperationalError
    djangos = next((getattr(db, name) for name in names if hasattr(db, name)), usual)
    return _make(type(error), djangos, str(error), (cause or error).args)


def _make(ours: type, djangos: type, message: str, arguments: tuple[Any, ...]) -> DatabaseError:
    error = _combined(ours, djangos)(*arguments)
    error.message = message
    assert isinstance(error, DatabaseError)
    return error


@cache
def _combined(ours: type, djangos: type) -> Any:
    methods = {
        "__str__": lambda self: self.message,
        "__reduce__": lambda self: (_make, (ours, djangos, self.message, self.args)),
    }
    return type(djangos.__name__, (ours, djangos), methods)
