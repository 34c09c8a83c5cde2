"""Converts the values that JSON has no type for, and refuses those that would arrive changed."""

import dataclasses
import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, time
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from queued.payloads.typed import TypedReader

# What a value is stored as. A result is not checked, because its task has already succeeded. A
# message is for other programs, so it also keeps its serialization aliases.
Purpose = Literal["input", "result", "message"]

_SEQUENCES = (list, tuple, set, frozenset, deque)
_AS_IT_IS = 'to store it all the same, pass a dict, such as its model_dump(mode="json")'


def json_form(value: Any, purpose: Purpose) -> Any:
    """Return the value as dicts, lists, text and numbers. Raises TypeError or ValueError."""
    if isinstance(value, Enum):
        return json_form(value.value, purpose)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return _object_form(value, purpose)
    if isinstance(value, _SEQUENCES):
        return [json_form(item, purpose) for item in value]
    if isinstance(value, Iterator):
        # pydantic would read a file or a generator to its end, which may never come.
        raise TypeError(f"a value of type {type(value).__name__} is an iterator; make it a list")
    if isinstance(value, Decimal) and not value.is_finite():
        raise ValueError("NaN and Infinity are not JSON")
    if isinstance(value, datetime) and (offset := value.utcoffset()) and offset.seconds % 60:
        value = value.astimezone(UTC)  # ISO 8601 has no seconds in an offset.
    if isinstance(value, time) and value.tzinfo and not _has_plain_offset(value):
        raise ValueError("a time of day can keep only a fixed offset; pass its zone's name apart")
    if isinstance(value, re.Pattern) and re.compile(value.pattern).flags != value.flags:
        raise ValueError("a pattern would lose its flags; write them into it, as in (?i)")
    if _field_names(value) is None:
        return _dumped(value, by_alias=True)
    return _record_form(value, purpose)


def _has_plain_offset(value: time) -> bool:
    offset = value.utcoffset()
    return offset is not None and not offset.seconds % 60


def _object_form(value: Mapping[Any, Any], purpose: Purpose) -> dict[str, Any]:
    result = {}
    for key, item in value.items():
        form = json_form(key, purpose)
        # pydantic finds no member for the key "1" in an enum whose value is 1, unless it is an int.
        is_unreadable = isinstance(key, Enum) and not isinstance(key, int | float)
        if isinstance(form, dict | list) or (is_unreadable and not isinstance(form, str)):
            raise TypeError(f"a key of type {type(key).__name__} has no JSON form; make it text")
        text = str.__str__(form) if isinstance(form, str) else json.dumps(form, allow_nan=False)
        if text in result:
            raise ValueError(f'two keys would both become "{text:.60}"; keep one')
        # The data of a web form, as Django and Flask give it.
        if hasattr(value, "getlist") and len(value.getlist(key)) > 1:
            raise ValueError(f'the key "{text:.60}" has several values; make them a list')
        result[text] = json_form(item, purpose)
    return result


def _field_names(value: object) -> list[str] | None:
    """Return the fields of a pydantic model or a dataclass, and None for any other value."""
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    fields = getattr(type(value), "model_fields", None)
    return None if fields is None else list(fields)


def _attributes(value: Any) -> dict[str, Any]:
    """Return all that a model or a dataclass holds: its fields, and what else has been set."""
    kind = type(value)
    others = {
        **getattr(value, "__dict__", {}),
        **(getattr(value, "__pydantic_extra__", None) or {}),
        **(getattr(value, "__pydantic_private__", None) or {}),
    }
    return {name: getattr(value, name, None) for name in _field_names(value) or ()} | {
        name: item
        for name, item in others.items()
        if not name.startswith("__") and not isinstance(getattr(kind, name, None), cached_property)
    }


def _dumped(value: object, *, by_alias: bool) -> Any:
    # Loaded only for values that need it: pydantic covers dataclasses, dates, Decimal and UUID.
    from pydantic_core import PydanticSerializationError, to_jsonable_python

    try:
        form = to_jsonable_python(value, by_alias=by_alias, round_trip=True, fallback=_refuse)
    except PydanticSerializationError as error:
        raise TypeError(str(error)) from None
    if "**********" in repr(form) and _holds_secret(value):
        raise ValueError(
            "it holds a pydantic secret, which would be stored as asterisks; "
            "give the service its secrets through its args"
        )
    return form


def _refuse(value: object) -> None:
    raise TypeError(
        f"a value of type {type(value).__name__} has no JSON form; use its id or its fields"
    )


def _holds_secret(value: object) -> bool:
    from pydantic import TypeAdapter

    unseen = [TypeAdapter(object).dump_python(value)]
    while unseen:
        if hasattr(item := unseen.pop(), "get_secret_value"):
            return True
        if isinstance(item, (dict, *_SEQUENCES)):
            unseen.extend(item.values() if isinstance(item, dict) else item)
    return False


@lru_cache(maxsize=1024)
def reader_of(kind: type) -> "TypedReader | None":
    """Return the reader of a class, or None if no payload can have that type."""
    from pydantic import PydanticUserError

    from queued.payloads.typed import TypedReader

    try:
        return TypedReader(kind)
    except (PydanticUserError, NameError):
        return None


def _record_form(value: Any, purpose: Purpose) -> Any:
    """Return a model or a dataclass in the form from which its own class reads it."""
    kind: type = type(value)
    reader = None if purpose == "message" else reader_of(kind)
    if reader is None:
        if purpose == "input" and dataclasses.is_dataclass(value):
            # No class will read it, so each field must be storable by itself.
            for field in dataclasses.fields(value):
                json_form(getattr(value, field.name), purpose)
        return _dumped(value, by_alias=True)
    # pydantic dumps a standard dataclass by field names, whatever its aliases are.
    is_pydantic = hasattr(value, "__pydantic_validator__")
    if is_pydantic and not reader.aliases.differ:
        form = _dumped(value, by_alias=True)
    else:
        form = reader.aliases.rekeyed(value, _dumped(value, by_alias=False))
    if purpose == "input":
        _check_round_trip(value, form, reader, is_validated=is_pydantic)
    return form


def _check_round_trip(
    value: object, form: Any, reader: "TypedReader", *, is_validated: bool
) -> None:
    """Raise ValueError if the value's own class would read its form as another value.

    Nothing has validated a standard dataclass, so whether it fits is left to its service.
    """
    from queued.payloads.typed import Misfit

    name = type(value).__name__
    try:
        received = reader.read(json.dumps(form, allow_nan=False))
    except Misfit as misfit:
        if not is_validated:
            return
        cause = f"{name} could not be read back ({misfit.problems[0]})"
        raise ValueError(f"{cause}; {_AS_IT_IS}") from None
    if changed := _first_change(value, received, name, may_convert=not is_validated):
        raise ValueError(
            f"{changed} would arrive changed, as happens to an excluded or private field, "
            f"a subclass's field, or one that a validator or serializer alters; {_AS_IT_IS}"
        )


def _first_change(sent: Any, received: Any, path: str, *, may_convert: bool) -> str | None:
    """Return the path of the first value that differs. An untyped one may arrive as its JSON."""
    names = _field_names(sent)
    pairs: Any
    if names is not None and _field_names(received) is not None:
        if not (isinstance(sent, type(received)) or isinstance(received, type(sent))):
            return path
        held = _attributes(sent).items()
        pairs = ((name, item, getattr(received, name, None)) for name, item in held)
    elif names is not None and isinstance(received, Mapping):
        json_form(sent, "input")  # It arrives as a dict, which must hold all of it.
        return None
    elif isinstance(sent, Mapping) and isinstance(received, Mapping):
        if len(sent) != len(received):
            return path
        # A TypedDict comes back in its own order, and other keys may come back as text.
        same_keys = sent.keys() == received.keys()
        values = [received[key] for key in sent] if same_keys else received.values()
        pairs = zip(sent, sent.values(), values, strict=True)
    elif isinstance(sent, list | tuple) and isinstance(received, list | tuple):
        if len(sent) != len(received):
            return path
        pairs = zip(range(len(sent)), sent, received, strict=True)
    else:
        is_converted = may_convert and received is not None and type(sent) is not type(received)
        return None if is_converted or _is_equivalent(sent, received) else path
    for key, before, after in pairs:
        if changed := _first_change(before, after, f"{path}.{key}", may_convert=may_convert):
            return changed
    return None


def _is_equivalent(sent: object, received: object) -> bool:
    try:
        if sent == received or json_form(sent, "message") == json_form(received, "message"):
            return True
        return bool(json_form(sent, "result") == received)
    except (TypeError, ValueError):
        # A class with a serializer of its own need not be comparable. NaN, though, was lost.
        return type(sent) is type(received)
