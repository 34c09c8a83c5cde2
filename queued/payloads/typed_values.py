"""Describes a value together with its classes, so that it can be made again as it was.

JSON alone turns a Decimal into text, and one dataclass into any other with the same fields. Here
each value that is not a JSON scalar is a list: its base type, its class, and its contents.

Reading imports nothing, and builds only subclasses of the base types below, so a stored text cannot
choose code to run.
"""

import dataclasses
import json
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from datetime import datetime
from enum import Enum
from functools import reduce
from typing import Any
from zoneinfo import ZoneInfo

from queued.errors import InvalidInput
from queued.payloads.exact_numbers import ExactFloat
from queued.payloads.json_forms import json_form, reader_of

# A class's module and qualified name.
ClassName = list[str]

_SCALARS = (str, int, float, bool, type(None))
_BASES: dict[str, Any] = {
    each.__name__: each for each in (str, int, float, list, tuple, set, frozenset, deque, dict)
}


def dump_typed(value: object) -> str:
    """Return the description as JSON, or raise InvalidInput if it would not give the value back."""
    try:
        described = describe(value)
        if describe(rebuild(json.loads(text := json.dumps(described)))) == described:
            return text
    except InvalidInput:
        raise
    except Exception as error:  # A class's own methods may raise anything.
        raise InvalidInput(f"it cannot be made again from its contents ({error})") from None
    raise InvalidInput("it would not come back as it is")


def load_typed(text: str) -> Any:
    """Return the value, or raise InvalidInput."""
    try:
        return rebuild(json.loads(text))
    except InvalidInput:
        raise
    except Exception as error:
        raise InvalidInput(f"its class has changed since it was recorded ({error})") from None


def is_same(returned: object, rebuilt: object) -> bool:
    """Tell whether two values are equal, classes included. A tuple may have become a list."""
    try:
        return bool(_as_lists(describe(returned)) == _as_lists(describe(rebuilt)))
    except (InvalidInput, TypeError, ValueError):
        return type(returned) is type(rebuilt) and returned == rebuilt


def describe(value: Any) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    base, contents = _contents(value)
    return [base, class_name(kind), contents]


def rebuild(described: Any) -> Any:
    if type(described) is not list:
        return described
    base, name, contents = described
    if base == "fields":
        return _with_fields(find_class(name), {key: rebuild(each) for key, each in contents})
    if base == "enum":
        return find_class(name, Enum)(rebuild(contents))
    if base == "digits":
        return ExactFloat(contents)
    if base == "zoned":
        local, zone, fold = contents
        naive = find_class(name, datetime).fromisoformat(local)
        return naive.replace(tzinfo=ZoneInfo(zone), fold=fold)
    if base == "form":
        if (reader := reader_of(find_class(name))) is None:
            raise InvalidInput(f"a {name[1]} cannot be made from JSON")
        return reader.read(json.dumps(contents))
    return _of_base(_BASES[base], find_class(name, _BASES[base]), contents)


def class_name(kind: type) -> ClassName:
    return [kind.__module__, kind.__qualname__]


def find_class(name: ClassName, base: type = object) -> Any:
    """Return the subclass of `base` that has this name, among those that are loaded."""
    module, qualified = name
    found: Any = reduce(
        lambda owner, part: getattr(owner, "__dict__", {}).get(part),
        qualified.split("."),
        sys.modules.get(module),
    )
    if not isinstance(found, type):
        # Such as one that is defined in a function. The latest definition is the one in use.
        alike = [each for each in _subclasses(base) if class_name(each) == [module, qualified]]
        found = alike[-1] if alike else None
    if found is None or not issubclass(found, base):
        raise InvalidInput(
            f"its class {module}.{qualified} is not loaded; import it at the top of the "
            "workflow's module, and keep that name for as long as tasks have recorded it"
        )
    return found


def _subclasses(base: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(base)
    for each in direct:
        yield each
        yield from _subclasses(each)


def _contents(value: Any) -> tuple[str, Any]:
    if isinstance(value, Enum):
        return "enum", describe(value.value)
    if isinstance(value, ExactFloat):
        return "digits", value.text
    if isinstance(value, datetime) and isinstance(value.tzinfo, ZoneInfo):
        return "zoned", [value.replace(tzinfo=None).isoformat(), value.tzinfo.key, value.fold]
    if (fields := _fields(value)) is not None:
        return "fields", [[key, describe(each)] for key, each in fields.items()]
    base = next((each for each in _BASES.values() if isinstance(value, each)), None)
    if base is None:
        return "form", json_form(value, "result")
    if base in _SCALARS:
        return base.__name__, json.loads(json.dumps(value))
    for setting in ("default_factory", "maxlen"):
        if isinstance(value, defaultdict | deque) and getattr(value, setting, None) is not None:
            remedy = f"return {'dict' if base is dict else 'list'}(...) of it"
            raise InvalidInput(f"a {type(value).__name__} would lose its {setting}; {remedy}")
    if base is dict:
        return "dict", [[describe(key), describe(each)] for key, each in dict.items(value)]
    items = list(map(describe, value))
    return base.__name__, sorted(items, key=repr) if base in (set, frozenset) else items


def _fields(value: Any) -> dict[str, Any] | None:
    """Return all that a dataclass or a pydantic model holds, and None for any other value."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (each.name for each in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})
    if hasattr(type(value), "model_construct"):
        hidden = ("__pydantic_extra__", "__pydantic_private__")
        return {**vars(value)} | {name: getattr(value, name) for name in hidden}
    return None


def _with_fields(kind: Any, fields: dict[str, Any]) -> Any:
    """Make a dataclass or a model without validation. A field that is new gets its default."""
    if hasattr(kind, "model_construct"):
        value = kind.model_construct(**{k: v for k, v in fields.items() if k in kind.model_fields})
    else:
        value = object.__new__(kind)
        for each in dataclasses.fields(kind):
            if each.name not in fields and each.default_factory is not dataclasses.MISSING:
                object.__setattr__(value, each.name, each.default_factory())
    for name, each in fields.items():
        object.__setattr__(value, name, each)
    return value


def _of_base(base: Any, kind: Any, contents: Any) -> Any:
    if base in _SCALARS:
        return base.__new__(kind, contents)
    if base in (tuple, frozenset):
        return base.__new__(kind, map(rebuild, contents))
    value = kind.__new__(kind)
    if base is dict:
        for key, each in contents:
            value[rebuild(key)] = rebuild(each)
    else:
        base.__init__(value, map(rebuild, contents))
    return value


def _as_lists(described: Any) -> Any:
    if type(described) is not list:
        return described
    if described[:2] == ["tuple", class_name(tuple)]:
        described = ["list", class_name(list), described[2]]
    return list(map(_as_lists, described))
