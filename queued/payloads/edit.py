"""Changes a payload: by a caller's function, or by the options of `queue edit`."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from queued.errors import InvalidInput
from queued.payloads.values import (
    MAX_JSON_DEPTH,
    USER_INPUT,
    VERBATIM,
    NotJson,
    dump_object,
    load_json,
    load_object,
)

Change = Callable[[dict[str, Any]], object]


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


def _find(document: Any, key: str) -> tuple[Any, Any] | None:
    """Return the object or list that has a key's value, and the name or index in it."""
    if isinstance(document, list):
        names: dict[str, Any] = {str(index): index for index in range(len(document))}
    elif isinstance(document, dict):
        names = {name: name for name in document}
    else:
        return None
    if key in names:
        return document, names[key]
    for text, name in names.items():
        if key.startswith(f"{text}.") and (found := _find(document[name], key[len(text) + 1 :])):
            return found
    return None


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
