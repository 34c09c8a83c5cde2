"""Decides whether a stored payload has the values that a `payload` filter asks for."""

import json
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from queued.errors import InvalidInput
from queued.payloads.values import dump_json

# Values by key, or conditions as a person types them: "order=18423".
PayloadFilter = Mapping[str, object] | str | Iterable[str]

MOST_CONDITIONS = 20
_UNREADABLE = (ValueError, ArithmeticError, RecursionError)

# Decimals compare exactly, whatever their number of digits.
_decode = json.JSONDecoder(parse_float=Decimal).decode


class Condition(NamedTuple):
    """Asks that the value at a key is one of these. Dots in the key lead to nested values."""

    key: str
    values: tuple[object, ...]


def parse_filter(given: PayloadFilter | None) -> tuple[Condition, ...] | None:
    """Return the filter's conditions, or None if it has none."""
    if given is None:
        return None
    if isinstance(given, Mapping):
        found = tuple(_flattened(_decode(dump_json(dict(given), "the payload filter"))))
    else:
        typed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        found = tuple(map(parse_condition, typed))
    if len(found) > MOST_CONDITIONS:
        raise InvalidInput(f"the payload filter has more than {MOST_CONDITIONS} values; give fewer")
    return found or None


def parse_condition(text: object) -> Condition:
    """Read KEY=VALUE. The value stands for that text and, if it is JSON, for what it spells."""
    key, equals, value = text.partition("=") if isinstance(text, str) else ("", "", "")
    if not (key.strip() and equals):
        raise InvalidInput(f"{text!r:.80} is not a payload filter; write KEY=VALUE, as order=18423")
    key, value = key.strip(), value.strip()
    try:
        return Condition(key, (value, _decode(value)))
    except _UNREADABLE:
        return Condition(key, (value,))


def has_values(stored: str | bytes | None, conditions: Iterable[Condition]) -> bool:
    """Tell whether a payload meets all conditions. One that is not valid JSON meets none."""
    try:
        payload = _decode(stored.decode() if isinstance(stored, bytes) else stored or "{}")
        return all(
            any(_is_same(found, wanted) for found in _values_at(payload, key) for wanted in values)
            for key, values in conditions
        )
    except _UNREADABLE:
        return False


def _flattened(wanted: dict[str, Any], prefix: str = "") -> Iterator[Condition]:
    for key, value in wanted.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield Condition(prefix + key, (value,))


def _values_at(document: Any, key: str) -> Iterator[Any]:
    """Yield what a key leads to. A dot may separate two names, or be part of one."""
    if isinstance(document, list):
        document = {str(index): item for index, item in enumerate(document)}
    if not isinstance(document, dict):
        return
    if key in document:
        yield document[key]
    if "." in key:
        for name, inner in document.items():
            if key.startswith(f"{name}."):
                yield from _values_at(inner, key[len(name) + 1 :])


def _is_same(found: Any, wanted: Any) -> bool:
    """Compare as JSON does, where true is not 1."""
    if found != wanted:
        return False
    if isinstance(wanted, dict):
        return all(_is_same(found[key], value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return all(map(_is_same, found, wanted))
    return isinstance(found, bool) == isinstance(wanted, bool)
