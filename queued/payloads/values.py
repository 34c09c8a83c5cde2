"""Checks and converts what is stored: JSON documents, names and text, each within its limit."""

import json
import re
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from queued.errors import InvalidInput
from queued.parsing.patterns import stem
from queued.payloads.exact_numbers import (
    marked,
    read_keeping_spelling,
    read_keeping_value,
    unmarked,
)

if TYPE_CHECKING:
    from queued.payloads.json_forms import Purpose

T = TypeVar("T")

MAX_JSON_BYTES = 8 * 1024 * 1024
MAX_JSON_DEPTH = 100
MAX_NAME_LENGTH = 255
MAX_TREE_DEPTH = 100
MAX_ERROR_LENGTH = 64 * 1024
MAX_INTEGER = 2**31 - 1
# The database returns this in place of a document that is over the limit. It is not JSON.
NOT_READ = "(not read, because it is larger than the limit of 8 MiB)"

_ROOM_FOR_COUNT = 40
_SCALARS = frozenset({str, int, float, bool, type(None)})


class NotJson(InvalidInput):
    """Reports text that does not have the syntax of JSON."""


class Unstorable(NamedTuple):
    """Stands for a result that another program could not pass on. `dump_json` refuses it."""

    cause: str


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not allowed in JSON")


def _refuse_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise InvalidInput(f'the key "{key:.60}" is given twice; keep one')
            seen.add(key)
    return found


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_decode = json.JSONDecoder(parse_constant=_refuse_constant, parse_float=read_keeping_value).decode
# For JSON that is only passed on: `dump_json` writes its numbers as they were spelt.
VERBATIM = json.JSONDecoder(parse_constant=_refuse_constant, parse_float=read_keeping_spelling)
# For JSON that a person gives us, who can still be asked which of two values is meant.
USER_INPUT = json.JSONDecoder(
    parse_float=read_keeping_spelling, object_pairs_hook=_refuse_duplicate_keys
)


def is_plain_json(value: Any) -> bool:
    """Tell whether a value consists of JSON's own types, so that it needs no converting."""
    kind = type(value)
    if kind is dict:
        for key, item in value.items():
            if type(key) is not str or not (type(item) in _SCALARS or is_plain_json(item)):
                return False
        return True
    if kind is list:
        return _SCALARS.issuperset(map(type, value)) or all(map(is_plain_json, value))
    return kind in _SCALARS


def dump_json(value: object, what: str, purpose: "Purpose" = "input") -> str:
    """Return JSON text that every database can store."""
    if type(value) is Unstorable:
        raise InvalidInput(value.cause)
    try:
        if is_plain_json(value):
            text = _encode(value)
        else:
            from queued.payloads.json_forms import json_form

            text = unmarked(_encode(marked(json_form(value, purpose))))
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
    return text


def load_json(text: str, what: str, decoder: json.JSONDecoder | None = None) -> Any:
    if text == NOT_READ:
        raise _too_large(what)
    if not _is_unicode(text):
        raise InvalidInput(f"{what} is not valid UTF-8; convert it before you store it")
    try:
        _check_limits(text, what)
        return decoder.decode(text) if decoder else _decode(text)
    except InvalidInput:
        raise
    except RecursionError:
        raise _too_deep(what) from None
    except ValueError as error:
        kind = NotJson if isinstance(error, json.JSONDecodeError) else InvalidInput
        raise kind(f"{what} is not valid JSON: {error}") from None


def load_object(
    text: str | None, what: str, decoder: json.JSONDecoder | None = None
) -> dict[str, Any]:
    """Decode a stored payload or meta_data. NULL and PHP's empty array read as an empty object."""
    if text is None or text == "{}":
        return {}
    value = load_json(text, what, decoder)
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


def check_pattern(value: object) -> str:
    """Check a category or a prefix that selects tasks. Its final stars are not part of a name."""
    if not isinstance(value, str) or not value.endswith("*"):
        return check_name(value, "category")
    check_name(stem(value) or "*", "category")
    return str.__str__(value)


def check_integer(value: object, what: str, minimum: int = -MAX_INTEGER) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value <= MAX_INTEGER:
        raise InvalidInput(
            f"{what} must be a whole number from {minimum} to {MAX_INTEGER}, not {value!r}"
        )
    return int(value)


def as_text(stored: T | bytes) -> T | str:
    """Decode what another program has stored as a BLOB, and return any other value as it is."""
    return stored.decode(errors="surrogateescape") if isinstance(stored, bytes) else stored


def storable(text: str) -> str:
    """Make any text fit a column: escape NUL and lone surrogates, and cut a huge text's middle.

    The result is within the limit, so a second call leaves it and its count as they are.
    """
    if len(text) <= MAX_ERROR_LENGTH and len(whole := _escaped(text)) <= MAX_ERROR_LENGTH:
        return whole
    kept = min(len(text), MAX_ERROR_LENGTH - _ROOM_FOR_COUNT) // 2
    while True:
        cut = _escaped(f"{text[:kept]}\n[{len(text) - 2 * kept} characters cut]\n{text[-kept:]}")
        if len(cut) <= MAX_ERROR_LENGTH:
            return cut
        kept //= 2  # Escapes have made it too long.


def _escaped(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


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
        raise _too_large(what)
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


def _too_large(what: str) -> InvalidInput:
    return InvalidInput(
        f"{what} is larger than the limit of 8 MiB; store the data elsewhere and pass its name"
    )


def _too_deep(what: str) -> InvalidInput:
    return InvalidInput(f"{what} is nested deeper than the limit of {MAX_JSON_DEPTH}; flatten it")


def check_isolation_level(given: object) -> str:
    """Return the name of an isolation level in lower case, with a space between its words."""
    level = " ".join(str(given).lower().replace("_", " ").replace("-", " ").split())
    if level not in ("read committed", "repeatable read", "serializable"):
        raise InvalidInput(
            f"{given!r} is not an isolation level; "
            'use "read committed", "repeatable read" or "serializable"'
        )
    return level


def is_schema_name(name: str) -> bool:
    """Tell whether a schema may have this name, which is also part of a channel's name."""
    return bool(re.fullmatch(r"[A-Za-z_][\w-]{0,55}", name, re.ASCII))
