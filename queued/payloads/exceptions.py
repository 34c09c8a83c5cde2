"""Describes an exception that a workflow has caught, so that later runs can be given its like."""

import json
from contextlib import suppress
from typing import Any

from queued.errors import InvalidInput
from queued.payloads.typed_values import class_name, dump_typed, find_class, load_typed
from queued.payloads.values import MAX_ERROR_LENGTH, storable

# Built-in exceptions keep these outside their `__dict__`.
_SLOTS = ("errno", "strerror", "filename", "code", "name", "value")


def dump_exception(error: BaseException) -> str:
    return json.dumps(_describe(error))


def load_exception(text: str) -> BaseException:
    """Return an exception of the same class and message, with the attributes that could be kept.

    Raises InvalidInput if its class cannot be made.
    """
    return _rebuild(json.loads(text))


def _describe(error: BaseException) -> dict[str, Any]:
    kind = type(error)
    slots = (*_SLOTS, *(name for each in kind.__mro__ for name in vars(each).get("__slots__", ())))
    held = {name: value for name in slots if (value := getattr(error, name, None)) is not None}
    described = {
        "classes": [class_name(each) for each in kind.__mro__ if issubclass(each, BaseException)],
        "message": storable(_message(error) or ""),
        "args": [_kept(each) or _kept(storable(repr(each))) for each in error.args],
        "attributes": {name: _kept(each) for name, each in (held | vars(error)).items()},
    }
    if isinstance(error, BaseExceptionGroup):
        described["members"] = list(map(_describe, error.exceptions))
    # A class that is written in C may be made only by a method of its own, as pydantic's is.
    with suppress(Exception):
        reduced: Any = error.__reduce__()
        if getattr(kind, reduced[0].__name__, None) == reduced[0]:
            described["factory"] = [reduced[0].__name__, dump_typed(reduced[1])]
    return described


def _rebuild(described: dict[str, Any]) -> BaseException:
    kind = _nearest_class(described["classes"])
    message = described["message"]
    try:
        error: BaseException = _instance(kind, described)
        if _message(error) != message:  # It is made from something that could not be kept.
            error = _instance(
                _subclass(kind, class_name(kind), __str__=lambda _: message), described
            )
    except Exception as problem:
        raise InvalidInput(f"its {kind.__name__} cannot be raised again ({problem})") from None
    return error


def _instance(kind: Any, described: dict[str, Any]) -> Any:
    if factory := described.get("factory"):
        return getattr(kind, factory[0])(*load_typed(factory[1]))
    args = [load_typed(each) for each in described["args"] if each]
    if "members" in described:
        args = [args[0], list(map(_rebuild, described["members"]))]
        error = BaseExceptionGroup.__new__(kind, *args)
    else:
        error = (OSError if issubclass(kind, OSError) else BaseException).__new__(kind)
    object.__setattr__(error, "args", tuple(args))
    for name, each in described["attributes"].items():
        with suppress(AttributeError, InvalidInput):
            object.__setattr__(error, name, each and load_typed(each))
    return error


def _nearest_class(names: list[list[str]]) -> Any:
    """Return the first class. If that is not loaded, no `except` names it, and its like will do."""
    for name in names:
        with suppress(InvalidInput):
            kind = find_class(name, BaseException)
            return kind if name == names[0] else _subclass(kind, names[0])
    raise InvalidInput("it is not the description of an exception")


def _subclass(base: type, name: list[str], **members: Any) -> type:
    module, qualified = name
    members |= {"__module__": module, "__qualname__": qualified}
    return type(qualified.rpartition(".")[2], (base,), members)


def _kept(value: object) -> str | None:
    with suppress(InvalidInput):
        if len(text := dump_typed(value)) <= 2 * MAX_ERROR_LENGTH:
            return text
    return None


def _message(error: BaseException) -> str | None:
    with suppress(Exception):
        return storable(str(error))
    return None
