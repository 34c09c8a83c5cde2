"""Checks and converts what is stored: JSON documents, names and text, each within its limit."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from queued.model.errors import InvalidInput

MAX_JSON_BYTES = 8 * 1024 * 1024
MAX_JSON_DEPTH = 100
MAX_NAME_LENGTH = 255
MAX_TREE_DEPTH = 100
MAX_ERROR_LENGTH = 64 * 1024
MAX_INTEGER = 2**31 - 1


def _simplify(value: object) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterator):
        # pydantic would read a file or a generator to its end, which may never come.
        raise TypeError(f"a value of type {type(value).__name__} is an iterator; make it a list")
    # Loaded only for values that need it: pydantic covers dataclasses, dates, Decimal and UUID.
    from pydantic_core import to_jsonable_python

    # In the form that the same model validates from.
    return to_jsonable_python(value, by_alias=True, round_trip=True, fallback=_refuse_value)


def _refuse_value(value: object) -> None:
    raise TypeError(
        f"a value of type {type(value).__name__} has no JSON form; use its id or its fields"
    )


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not allowed in JSON")


_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_simplify
).encode
_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode


def dump_json(value: object, what: str) -> str:
    """Return JSON text that every database can store."""
    try:
        text = _encode(value)
    except RecursionError:
        raise _too_deep(what) from None
    except (TypeError, ValueError) as error:
        cause = "NaN and Infinity are not JSON" if "Out of range" in str(error) else error
        raise InvalidInput(f"{what} cannot be stored as JSON: {cause}") from None
    if not _is_unicode(text):
        text = text.encode(errors="backslashreplace").decode()  # JSON spells escapes the same way
    _check_limits(text, what)
    return text


def dump_object(value: object, what: str) -> str:
    text = "{}" if value is None else dump_json(value, what)
    if text == "[]":
        return "{}"
    if text[0] != "{":
        raise InvalidInput(f'{what} must be a JSON object such as {{"order": 7}}, not {text[:40]}')
    if '"**********"' in text and _holds_secret(value):
        raise InvalidInput(
            f"{what} holds a pydantic secret, which would be stored as asterisks; "
            "give the service its secrets through its args"
        )
    return text


def load_json(text: str, what: str) -> Any:
    if not _is_unicode(text):
        raise InvalidInput(f"{what} is not valid UTF-8; convert it before you store it")
    try:
        _check_limits(text, what)
        return _decode(text)
    except InvalidInput:
        raise
    except RecursionError:
        raise _too_deep(what) from None
    except ValueError as error:
        raise InvalidInput(f"{what} is not valid JSON: {error}") from None


def load_object(text: str | None, what: str) -> dict[str, Any]:
    """Decode a stored payload or meta_data. NULL and PHP's empty array read as an empty object."""
    if text is None or text == "{}":
        return {}
    value = load_json(text, what)
    if isinstance(value, dict):
        return value
    if value == []:
        return {}
    raise InvalidInput(f'{what} must be a JSON object such as {{"order": 7}}, not {text!s:.40}')


def check_name(value: object, what: str) -> str:
    if not isinstance(value, str) or not value:
        raise InvalidInput(f"{what} must be text that is not empty, not {value!r}")
    if len(value) > MAX_NAME_LENGTH:
        raise InvalidInput(f"{what} is longer than the limit of {MAX_NAME_LENGTH} characters")
    if "\0" in value or not _is_unicode(value):
        raise InvalidInput(f"{what} {value!r} holds a NUL or invalid Unicode; remove it")
    # Plain text even from an enum, which drivers and the worker's pipe treat differently.
    return str.__str__(value)


def check_integer(value: object, what: str, minimum: int = -MAX_INTEGER) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value <= MAX_INTEGER:
        raise InvalidInput(
            f"{what} must be a whole number from {minimum} to {MAX_INTEGER}, not {value!r}"
        )
    return int(value)


def storable(text: str) -> str:
    """Make any text fit a column: escape NUL and lone surrogates, and cut a huge text's middle."""
    if len(text) > MAX_ERROR_LENGTH:
        half = MAX_ERROR_LENGTH // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half} characters cut]\n{text[-half:]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def _holds_secret(value: object) -> bool:
    from pydantic import TypeAdapter

    unseen = [TypeAdapter(object).dump_python(value)]
    while unseen:
        if hasattr(item := unseen.pop(), "get_secret_value"):
            return True
        if isinstance(item, dict | list | tuple | set):
            unseen.extend(item.values() if isinstance(item, dict) else item)
    return False


def _is_unicode(text: str) -> bool:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return False
    return True


def _check_limits(text: str, what: str) -> None:
    if len(text) <= 2 * MAX_JSON_DEPTH:
        return
    if len(text) > MAX_JSON_BYTES // 4 and len(text.encode()) > MAX_JSON_BYTES:
        raise InvalidInput(
            f"{what} is larger than the limit of 8 MiB; store the data elsewhere and pass its name"
        )
    if text.count("{") + text.count("[") > MAX_JSON_DEPTH and _depth(text) > MAX_JSON_DEPTH:
        raise _too_deep(what)


def _depth(text: str) -> int:
    depth = 0
    level = [_decode(text)]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [
            inner
            for item in containers
            for inner in (item.values() if type(item) is dict else item)
        ]
    return depth


def _too_deep(what: str) -> InvalidInput:
    return InvalidInput(f"{what} is nested deeper than the limit of {MAX_JSON_DEPTH}; flatten it")


def is_schema_name(name: str) -> bool:
    """Tell whether a schema may have this name, which is also part of a channel's name."""
    return bool(re.fullmatch(r"[A-Za-z_][\w-]{0,55}", name, re.ASCII))
