"""Checks a payload as it is added, when the caller has named the service by its code."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from queued.errors import ConfigError, InvalidInput, InvalidPayload
from queued.services.payloads import is_plain, validator
from queued.services.service import Service
from queued.services.task import Task


class PayloadChecker:
    """Refuses the payloads that a service would fail on, and those meant for another service."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def __call__(self, payload: object, text: str) -> None:
        wanted = self._wanted
        if wanted is None:
            if text != "{}":
                raise InvalidInput("it takes no payload; leave it out, or give it a parameter")
        elif wanted is not Task and not is_plain(wanted):
            _check_class(payload, wanted)
            try:
                self._validate(text)
            except InvalidPayload as error:
                raise InvalidInput(str(error)) from None

    @cached_property
    def _wanted(self) -> Any:
        try:
            return self._service.payload_type()
        except ConfigError:
            # The first parameter may be filled from `args`, which only a processor knows.
            return Any

    @cached_property
    def _validate(self) -> Callable[[str], Any]:
        return validator(self._wanted)


def _check_class(payload: object, wanted: Any) -> None:
    """Refuse a dataclass or model of another class, even if its fields happen to fit."""
    classes = tuple(_classes(wanted))
    if all(map(_has_fields, (type(payload), *classes))) and not isinstance(payload, classes):
        names = " or ".join(each.__name__ for each in classes)
        raise InvalidInput(f"payload must be {names}, not {type(payload).__name__}")


def _classes(annotation: Any) -> list[Any]:
    """Return the alternatives that an annotation allows, without type arguments and None."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _classes(arguments[0])
    if origin in (Union, UnionType):
        return [each for member in arguments for each in _classes(member)]
    if generic := getattr(annotation, "__pydantic_generic_metadata__", None):
        origin = generic["origin"]
    return [] if annotation is NoneType else [origin or annotation]


def _has_fields(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "model_fields")
