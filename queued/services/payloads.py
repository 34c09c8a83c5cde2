"""Giving a service its payload as the type that it asks for."""

import inspect
import typing
from collections.abc import Callable, Mapping
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from queued.model.errors import InvalidPayload
from queued.model.values import dump_json
from queued.services.task import Task

_PLAIN = (inspect.Parameter.empty, Any, object, dict, dict[str, Any], Mapping, Mapping[str, Any])


def payload_reader(
    function: Callable[..., Any], parameter: inspect.Parameter
) -> Callable[[Task], Any]:
    # Only this annotation: the others may name things that exist just for a type checker.
    annotated = SimpleNamespace(__annotations__={"payload": parameter.annotation})
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    wanted = typing.get_type_hints(annotated, namespace, include_extras=True)["payload"]
    if wanted is Task:
        return lambda task: task
    if wanted in _PLAIN:
        return attrgetter("payload")
    return _validator(wanted)


def _validator(wanted: Any) -> Callable[[Task], Any]:
    from pydantic import TypeAdapter, ValidationError

    adapter: TypeAdapter[Any] = TypeAdapter(wanted)

    def validate(task: Task) -> Any:
        try:
            return adapter.validate_json(dump_json(task.payload, "payload"))
        except ValidationError as error:
            problems = "; ".join(
                f"{'.'.join(map(str, problem['loc'])) or 'payload'}: {problem['msg']}"
                for problem in error.errors()
            )
            raise InvalidPayload(f"payload does not fit {error.title}: {problems}") from None

    return validate
