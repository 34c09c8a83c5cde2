"""Converts a task's payload to the type with which its service is annotated."""

import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from queued.model.errors import ConfigError, InvalidPayload
from queued.services.task import Task, context_of

_ANYTHING = (inspect.Parameter.empty, Any, object)
_MAPPINGS = (dict, Mapping, MutableMapping)
_NEVER_OBJECTS = (str, bytes, int, float, bool, list, tuple, set)
# Linters move these imports under TYPE_CHECKING, and they mean the same everywhere.
_WELL_KNOWN = {"Any": Any, "Mapping": Mapping, "MutableMapping": MutableMapping, "Task": Task}
_PROBLEMS_SHOWN = 10


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    options: dict[str, Any] = {"follow_wrapped": follow_wrapped}
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        options["annotation_format"] = Format.FORWARDREF
    return inspect.signature(function, **options)


def payload_type(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Resolve the annotation of the parameter that receives the payload."""
    # The other annotations may name things that exist just for a type checker.
    annotated = SimpleNamespace(__annotations__={"payload": parameter.annotation})
    try:
        hints = typing.get_type_hints(annotated, _namespace(function), include_extras=True)
    except (NameError, AttributeError) as error:
        raise _undefined(error) from None
    wanted = hints["payload"]
    if (kind := typing.get_origin(wanted) or wanted) in _NEVER_OBJECTS:
        raise ConfigError(
            f'its argument "{parameter.name}" is given the whole payload, which is a JSON object '
            f"and never {kind.__name__}; annotate it as dict, or as a dataclass"
        )
    return wanted


def _undefined(error: Exception) -> ConfigError:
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


def payload_reader(
    function: Callable[..., Any], parameter: inspect.Parameter
) -> Callable[[Task], Any]:
    """Return the function that makes this parameter's argument from a task."""
    if (wanted := payload_type(function, parameter)) is Task:
        return lambda task: task
    if _is_plain(wanted):
        return attrgetter("payload")
    return _validator(wanted)


def _is_plain(wanted: Any) -> bool:
    """Tell whether every JSON object fits, so that the worker need not import pydantic."""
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
            return adapter.validate_json(context_of(task).row.payload if task.payload else "{}")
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

    try:
        with nullcontext() if sys.version_info >= (3, 12) else _accepting_typeddict():
            adapter = TypeAdapter(wanted)
            # Newer pydantic puts an unknown name off until first use, and then does not name it.
            if not getattr(adapter, "pydantic_complete", True):
                adapter.rebuild()
            return adapter
    except NameError as error:
        raise _undefined(error) from None
    except PydanticSchemaGenerationError:
        raise ConfigError(
            f"a payload cannot be read as {wanted!r}; annotate it as dict, or as a dataclass, "
            "TypedDict or pydantic model whose fields have a JSON form"
        ) from None


@contextmanager
def _accepting_typeddict() -> Iterator[None]:
    """Make pydantic accept typing.TypedDict before Python 3.12. It has no public switch for this.

    It refuses because it cannot see the base classes there, but only their settings are lost.
    """
    from pydantic._internal import _generate_schema as schemas

    before = getattr(schemas, "_SUPPORTS_TYPEDDICT", True)
    schemas._SUPPORTS_TYPEDDICT = True
    try:
        yield
    finally:
        schemas._SUPPORTS_TYPEDDICT = before
