"""Rebuilds a checkpoint's result as the type with which its function is annotated."""

import inspect
import typing
from collections.abc import Awaitable, Callable, Coroutine
from functools import lru_cache, partial
from typing import Any

from queued.errors import ConfigError, InvalidInput
from queued.payloads.values import load_json
from queued.services import payloads

# Makes a value from JSON text, or raises InvalidInput.
Reader = Callable[[str], Any]

_JSON_TYPES = (inspect.Parameter.empty, Any, object, None, type(None), str, int, bool, dict, list)
_read_plain = partial(load_json, what="its result")


def result_reader(function: Callable[..., Any]) -> Reader:
    """Return the reader for a function's results. Raises InvalidInput if their type is unknown."""
    wanted = function if inspect.isclass(function) else _annotation(function)
    if wanted in _JSON_TYPES:
        return _read_plain
    try:
        wanted = payloads.resolved(wanted, function)
    except (NameError, AttributeError) as error:
        raise InvalidInput(
            f"its function's return type is needed to rebuild the result, but {error}; "
            "import it at the top of its module, outside TYPE_CHECKING"
        ) from None
    if typing.get_origin(wanted) in (Awaitable, Coroutine):
        wanted = typing.get_args(wanted)[-1]
    if wanted in _JSON_TYPES:
        return _read_plain
    try:
        return _typed_reader(wanted)
    except TypeError:  # An annotation may hold what cannot be hashed.
        return _typed_reader.__wrapped__(wanted)


def _annotation(function: Callable[..., Any]) -> Any:
    try:
        return payloads.signature_of(function).return_annotation
    except ValueError:  # A function written in C need not tell its signature.
        return Any


@lru_cache(maxsize=1024)
def _typed_reader(wanted: Any) -> Reader:
    from pydantic import ValidationError

    try:
        validate = payloads.json_validator(wanted)
    except ConfigError as error:
        if isinstance(error.__context__, NameError):
            raise InvalidInput(str(error).replace("the payload's", "the result's")) from None
        return _read_plain  # No payload could have this type either.

    def read(text: str) -> Any:
        try:
            return validate(text)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "result"
            raise InvalidInput(
                f"its recorded result does not fit {getattr(wanted, '__name__', error.title)} "
                f"({where}: {problem['msg']}); correct the function's return type, or give the "
                "checkpoint a new name to call it again"
            ) from None

    return read
