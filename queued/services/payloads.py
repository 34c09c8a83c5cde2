"""Giving a service its payload as the type that it asks for."""

import inspect
import sys
import typing
from collections.abc import Callable, Mapping, MutableMapping
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from queued.model.errors import ConfigError, InvalidPayload
from queued.services.task import Task

_ANYTHING = (inspect.Parameter.empty, Any, object)
_MAPPINGS = (dict, Mapping, MutableMapping)
# Linters move these imports under TYPE_CHECKING, and they mean the same everywhere.
_WELL_KNOWN = {"Any": Any, "Mapping": Mapping, "MutableMapping": MutableMapping, "Task": Task}
_PROBLEMS_SHOWN = 10


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    options: dict[str, Any] = {"follow_wrapped": follow_wrapped}
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        options["annotation_format"] = Format.FORWARDREF
    return inspect.signature(function, **options)


def payload_reader(
    function: Callable[..., Any], parameter: inspect.Parameter
) -> Callable[[Task], Any]:
    # Only this annotation: the others may name things that exist just for a type checker.
    annotated = SimpleNamespace(__annotations__={"payload": parameter.annotation})
    namespace = _WELL_KNOWN | getattr(inspect.unwrap(function), "__globals__", {})
    try:
        wanted = typing.get_type_hints(annotated, namespace, include_extras=True)["payload"]
    except NameError as error:
        raise ConfigError(
            f"the payload's type is needed to validate it, but {error}; "
            "import it at the top of the service's module, outside TYPE_CHECKING"
        ) from None
    if wanted is Task:
        return lambda task: task
    if _is_plain(wanted):
        return attrgetter("payload")
    return _validator(wanted)


def _is_plain(wanted: Any) -> bool:
    """Whether every JSON object fits, which spares the worker pydantic."""
    return wanted in _ANYTHING or (
        (typing.get_origin(wanted) or wanted) in _MAPPINGS
        and all(values in _ANYTHING for values in typing.get_args(wanted)[1:])
        and all(keys in (str, *_ANYTHING) for keys in typing.get_args(wanted)[:1])
    )


def _validator(wanted: Any) -> Callable[[Task], Any]:
    from pydantic import ValidationError

    adapter = _adapter(wanted)

    def validate(task: Task) -> Any:
        try:
            # From JSON, so that a strict model takes a date or a Decimal as its text.
            return adapter.validate_json(task._head.payload if task.payload else "{}")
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


def _adapter(wanted: Any) -> Any:
    from pydantic import PydanticSchemaGenerationError, TypeAdapter
    from pydantic._internal import _generate_schema as schemas

    # Before Python 3.12 pydantic refuses typing.TypedDict, for want of its base classes. Only
    # pydantic settings inherited from such a base are lost, and it has no public switch.
    before = getattr(schemas, "_SUPPORTS_TYPEDDICT", True)
    schemas._SUPPORTS_TYPEDDICT = True
    try:
        return TypeAdapter(wanted)
    except PydanticSchemaGenerationError:
        raise ConfigError(
            f"a payload cannot be read as {wanted!r}; annotate it as dict, or as a dataclass, "
            "TypedDict or pydantic model whose fields have a JSON form"
        ) from None
    finally:
        schemas._SUPPORTS_TYPEDDICT = before
