"""Filters and edits stored payloads by their keys, in which dots lead to nested values."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from decimal import Decimal
from typing import Any, NamedTuple

from queued.errors import InvalidInput
from queued.payloads.values import (
    MAX_JSON_DEPTH,
    USER_INPUT,
    VERBATIM,
    NotJson,
    dump_json,
    dump_object,
    load_json,
    load_object,
)

# Values by key, or conditions as a person types them: "order=18423".
PayloadFilter = Mapping[str, object] | str | Iterable[str]

MOST_CONDITIONS = 20
_UNREADABLE = (ValueError, ArithmeticError, RecursionError)

# Decimals compare exactly, whatever their number of digits.
_decode = json.JSONDecoder(parse_float=Decimal).decode

Change = Callable[[dict[str, Any]], object]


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
            any(
                _is_same(holder[name], wanted)
                for holder, name in _places_of(payload, key)
                for wanted in values
            )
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


def _places_of(document: Any, key: str) -> Iterator[tuple[Any, Any]]:
    """Yield each object or list that has a value for the key, with the name or index in it.

    A dot may separate two names, or be part of one.
    """
    if isinstance(document, list):
        names: Any = {str(index): index for index in range(len(document))}
    elif isinstance(document, dict):
        names = {name: name for name in document}
    else:
        return
    if key in names:
        yield document, names[key]
    for text, name in names.items() if "." in key else ():
        if key.startswith(f"{text}."):
            yield from _places_of(document[name], key[len(text) + 1 :])


def _is_same(found: Any, wanted: Any) -> bool:
    """Compare as JSON does, where true is not 1."""
    if found != wanted:
        return False
    if isinstance(wanted, dict):
        return all(_is_same(found[key], value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return all(map(_is_same, found, wanted))
    return isinstance(found, bool) == isinstance(wanted, bool)


class UnreadablePayload(Exception):
    """Says that a stored payload is no JSON object, so that no function can be given it."""


def rewritten(change: Change, stored: str | None) -> str | None:
    """Return the text that `change` makes of a stored payload, or None if it is the same."""
    try:
        payload = load_object(stored, "the payload", VERBATIM)
    except InvalidInput:
        raise UnreadablePayload from None
    before = dump_object(payload, "the payload")
    changed = change(payload)
    if changed is None:
        raise InvalidInput("the function returned None; it must return the new payload")
    after = dump_object(changed, "the new payload")
    return None if after == before else after


class KeyEdits(NamedTuple):
    """Renames keys, then removes keys, then sets keys. Dots in a key lead to nested values."""

    renames: Sequence[tuple[str, str]] = ()
    removals: Sequence[str] = ()
    settings: Sequence[tuple[str, object]] = ()

    def __call__(self, payload: dict[str, Any]) -> dict[str, Any]:
        for old, new in self.renames:
            if source := _find(payload, old):
                value = source[0].pop(source[1])
                if (target := _find(payload, new)) and target[0][target[1]] != value:
                    raise InvalidInput(
                        f'it has both "{old}" and "{new}", with different values; '
                        "leave it out, or --unset one of them first"
                    )
                _put(payload, new, value)
        for key in self.removals:
            if place := _find(payload, key):
                del place[0][place[1]]
        for key, value in self.settings:
            _put(payload, key, deepcopy(value))
        return payload


def parse_key(text: str) -> str:
    key = text.strip()
    if "=" in key or not all(key.split(".")):
        raise InvalidInput(f'"{text:.80}" is not a key; write one such as order or customer.id')
    if key.count(".") >= MAX_JSON_DEPTH:
        raise InvalidInput(f'"{text:.80}" is nested deeper than the limit of {MAX_JSON_DEPTH}')
    return key


def parse_rename(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not equals:
        raise InvalidInput(f'"{text:.80}" has no new name; write OLD=NEW, as in order_id=order')
    return parse_key(old), parse_key(new)


def parse_setting(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InvalidInput(f'"{text:.80}" has no value; write KEY=JSON, as in copies=2')
    try:
        return parse_key(key), load_json(value, f'the value of "{key:.80}"', USER_INPUT)
    except NotJson as error:
        raise InvalidInput(f"""{error}; text needs quotes, as in 'carrier="DHL"'""") from None


def _find(payload: dict[str, Any], key: str) -> tuple[Any, Any] | None:
    return next(_places_of(payload, key), None)


def _put(payload: dict[str, Any], key: str, value: object) -> None:
    """Set a key's value, and make the objects that lead to it."""
    outer, _, name = key.rpartition(".")
    if place := _find(payload, key):
        place[0][place[1]] = value
    elif not outer:
        payload[name] = value
    elif (place := _find(payload, outer)) is None:
        _put(payload, outer, {name: value})
    elif isinstance(parent := place[0][place[1]], dict):
        parent[name] = value
    else:
        raise InvalidInput(f'"{outer}" is not an object, so "{name}" cannot be set in it')
