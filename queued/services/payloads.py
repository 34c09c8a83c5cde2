"""Converts a task's payload to the type with which its service is annotated."""

import inspect
import json
import re
import sys
import typing
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from queued.errors import ConfigError, InvalidPayload
from queued.payloads.aliases import Aliases, nodes
from queued.payloads.exact_numbers import ExactFloat, dumps, read_keeping_spelling
from queued.payloads.typed_dicts import accepting_typeddict
from queued.payloads.values import VERBATIM

_ANYTHING = (inspect.Parameter.empty, Any, object)
_MAPPINGS = (dict, Mapping, MutableMapping)
# Linters move these imports under TYPE_CHECKING, and they mean the same everywhere.
_WELL_KNOWN = {"Any": Any, "Mapping": Mapping, "MutableMapping": MutableMapping}
_PROBLEMS_SHOWN = 10
# Finds each JSON number that has a fraction or an exponent, and some text that only looks like one.
_FRACTION = re.compile(r"[:,\[]\s*-?\d+[.eE]")
_LARGEST_EXACT_INTEGER = 2**53


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    options: dict[str, Any] = {"follow_wrapped": follow_wrapped}
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        options["annotation_format"] = Format.FORWARDREF
    return inspect.signature(function, **options)


def resolved(annotation: Any, function: Callable[..., Any], **known: type) -> Any:
    """Resolve one of a function's annotations. The others may exist just for a type checker."""
    if type(annotation) is type:
        return annotation
    annotated = SimpleNamespace(__annotations__={"one": annotation})
    return typing.get_type_hints(annotated, known | _namespace(function), include_extras=True)[
        "one"
    ]


def json_validator(wanted: Any) -> Callable[[str], Any]:
    """Return the function that makes a value of this type from JSON, as it would a payload."""
    return _json_reader(_adapter(wanted))


def undefined_type(error: Exception) -> ConfigError:
    cause = str(error).partition("\n")[0]
    return ConfigError(
        f"the payload's type is needed to validate it, but {cause}; "
        "import it at the top of its module, outside TYPE_CHECKING"
    )


def _namespace(function: Any) -> dict[str, Any]:
    """Return the names that a quoted annotation may use: globals, and nested classes."""
    owner = getattr(function, "__self__", function)
    classes = (owner if inspect.isclass(owner) else type(owner)).__mro__
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    module = getattr(inner, "__globals__", None) or vars(sys.modules[type(inner).__module__])
    nested = {
        name: value
        for each in reversed(classes)
        for name, value in vars(each).items()
        if inspect.isclass(value)
    }
    return _WELL_KNOWN | module | nested


def is_plain(wanted: Any) -> bool:
    """Tell whether every JSON object fits, so that the worker need not import pydantic."""
    return wanted in _ANYTHING or (
        (typing.get_origin(wanted) or wanted) in _MAPPINGS
        and all(values in _ANYTHING for values in typing.get_args(wanted)[1:])
        and all(keys in (str, *_ANYTHING) for keys in typing.get_args(wanted)[:1])
    )


def validator(wanted: Any) -> Callable[[str], Any]:
    """Return the function that builds this type from JSON text, or raises InvalidPayload."""
    from pydantic import ValidationError

    adapter = _adapter(wanted)
    read = _json_reader(adapter)

    def validate(text: str) -> Any:
        try:
            return read(text)
        except ValidationError as error:
            problems = [
                f"{'.'.join(map(str, problem['loc'])) or 'payload'}: {problem['msg']}"
                for problem in error.errors()[:_PROBLEMS_SHOWN]
            ]
            if more := error.error_count() - len(problems):
                problems.append(f"and {more} more")
            name = getattr(wanted, "__name__", error.title)
            raise InvalidPayload(f"payload does not fit {name}: {'; '.join(problems)}") from None

    return validate


def _json_reader(adapter: Any) -> Callable[[str], Any]:
    """Return the function that validates a payload's text, and loses no field and no digit."""
    schema = dict(adapter.core_schema)
    aliases = Aliases(schema)
    has_decimals = any(node["type"] == "decimal" for node in nodes(schema))
    is_strict = any(node.get("config", node).get("strict") for node in nodes(schema))

    def read(text: str) -> Any:
        if aliases.need_adapting:
            text = dumps(aliases.adapted(VERBATIM.decode(text)))
        exact = _with_exact_numbers(text, has_decimals) if _FRACTION.search(text) else None
        if exact is None:
            # From JSON, so that a strict model takes a date or a Decimal as its text.
            return adapter.validate_json(text)
        # pydantic's JSON parser rounds to a float, but it makes a Decimal from a float's `str`.
        if is_strict:
            adapter.validate_json(text)
        return adapter.validate_python(exact, strict=False)

    return read


def _with_exact_numbers(text: str, has_decimals: bool) -> Any:
    """Decode a payload if a float would change a number for a Decimal or an int. Else None."""
    matters = False

    def read_number(written: str) -> float:
        nonlocal matters
        number = read_keeping_spelling(written)
        if isinstance(number, ExactFloat) and abs(number) >= _LARGEST_EXACT_INTEGER:
            from decimal import Decimal

            if (whole := int(Decimal(written))) == Decimal(written):
                matters = True
                return whole
        elif not has_decimals:
            return float(number)
        matters |= isinstance(number, ExactFloat)
        return number

    decoded = json.loads(text, parse_float=read_number)
    return decoded if matters else None


def _adapter(wanted: Any) -> Any:
    from pydantic import PydanticSchemaGenerationError, TypeAdapter

    try:
        with accepting_typeddict():
            adapter = TypeAdapter(wanted)
            # Newer pydantic puts an unknown name off until first use, and then does not name it.
            if not getattr(adapter, "pydantic_complete", True):
                adapter.rebuild()
            return adapter
    except NameError as error:
        raise undefined_type(error) from None
    except PydanticSchemaGenerationError:
        raise ConfigError(
            f"a payload cannot be read as {wanted!r}; annotate it as dict, or as a dataclass, "
            "TypedDict or pydantic model whose fields have a JSON form"
        ) from None
