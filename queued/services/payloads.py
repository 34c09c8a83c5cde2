"""Converts a payload, or a checkpoint's result, to the type with which it is annotated."""

import inspect
import sys
import typing
from collections.abc import Awaitable, Callable, Coroutine, Mapping, MutableMapping
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

from queued.errors import ConfigError, InvalidInput, InvalidPayload
from queued.payloads.values import load_json

_ANYTHING = (inspect.Parameter.empty, Any, object)
_MAPPINGS = (dict, Mapping, MutableMapping)
# Linters move these imports under TYPE_CHECKING, and they mean the same everywhere.
_WELL_KNOWN = {"Any": Any, "Mapping": Mapping, "MutableMapping": MutableMapping}
_PROBLEMS_SHOWN = 10

# Makes a value from JSON text, or raises InvalidInput.
Reader = Callable[[str], Any]

_JSON_TYPES = (inspect.Parameter.empty, Any, object, None, type(None), str, int, bool, dict, list)
_RESULT_TYPE = "its function's return type is needed to rebuild the result"
read_plain = partial(load_json, what="its result")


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
    names = known | _namespace(function)
    return typing.get_type_hints(annotated, names, include_extras=True)["one"]


def undefined_type(error: Exception) -> ConfigError:
    return ConfigError(_undefined("the payload's type is needed to validate it", error))


def _undefined(need: str, error: Exception) -> str:
    cause = str(error).partition("\n")[0]
    return f"{need}, but {cause}; import it at the top of its module, outside TYPE_CHECKING"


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
    from pydantic import PydanticSchemaGenerationError

    from queued.payloads.typed import Misfit, TypedReader

    try:
        reader = TypedReader(wanted)
    except NameError as error:
        raise undefined_type(error) from None
    except PydanticSchemaGenerationError:
        raise ConfigError(
            f"a payload cannot be read as {wanted!r}; annotate it as dict, or as a dataclass, "
            "TypedDict or pydantic model whose fields have a JSON form"
        ) from None

    def validate(text: str) -> Any:
        try:
            return reader.read(text)
        except Misfit as misfit:
            shown = "; ".join(misfit.problems[:_PROBLEMS_SHOWN])
            if more := len(misfit.problems[_PROBLEMS_SHOWN:]):
                shown += f"; and {more} more"
            raise InvalidPayload(f"payload does not fit {misfit.type_name}: {shown}") from None

    return validate


def result_reader(function: Callable[..., Any]) -> Reader:
    """Return the reader for a function's results. Raises InvalidInput if their type is unknown."""
    wanted = function if inspect.isclass(function) else _return_annotation(function)
    if wanted in _JSON_TYPES:
        return read_plain
    try:
        wanted = resolved(wanted, function)
    except (NameError, AttributeError) as error:
        raise InvalidInput(_undefined(_RESULT_TYPE, error)) from None
    if typing.get_origin(wanted) in (Awaitable, Coroutine):
        wanted = typing.get_args(wanted)[-1]
    if wanted in _JSON_TYPES:
        return read_plain
    try:
        return _typed_reader(wanted)
    except TypeError:  # An annotation may hold what cannot be hashed.
        return _typed_reader.__wrapped__(wanted)


def _return_annotation(function: Callable[..., Any]) -> Any:
    try:
        return signature_of(function).return_annotation
    except ValueError:  # A function written in C need not tell its signature.
        return Any


@lru_cache(maxsize=1024)
def _typed_reader(wanted: Any) -> Reader:
    from pydantic import PydanticSchemaGenerationError

    from queued.payloads.typed import Misfit, TypedReader

    try:
        reader = TypedReader(wanted)
    except NameError as error:
        raise InvalidInput(_undefined(_RESULT_TYPE, error)) from None
    except PydanticSchemaGenerationError:
        return read_plain  # No payload could have this type either.

    def read(text: str) -> Any:
        try:
            return reader.read(text)
        except Misfit as misfit:
            raise InvalidInput(
                f"its recorded result does not fit {misfit.type_name} ({misfit.problems[0]}); "
                "correct the function's return type, or use a new name to have it called again"
            ) from None

    return read
