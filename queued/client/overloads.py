"""Tells type checkers which payload goes with which service, in `add` and `schedule`.

`Queue` and `AsyncQueue` share these overloads, and differ only in the type of the result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, TypeVar, Unpack, overload

from queued.domain.new_task import TaskOptions

if TYPE_CHECKING:
    from zoneinfo import ZoneInfo

    from queued.domain.services import (
        ClassTaking,
        FunctionTaking,
        Given,
        Payload,
        TakesAnything,
        TakesNothing,
    )
    from queued.services.task import Task

Result = TypeVar("Result", covariant=True)


class AddOptions(TaskOptions, total=False):
    """Lists the keywords of `add`."""

    connection: Any


class ScheduleOptions(TypedDict, total=False):
    """Lists the keywords of `schedule`."""

    run_category: str | None
    timezone: str | ZoneInfo | None
    connection: Any
    by: str | None
    reason: str | None


class Add(Protocol[Result]):
    """Adds a task and returns its id, or that of the task that holds its `unique_key`."""

    @overload
    def __call__(
        self, model: TakesAnything[Task], payload: object = None, **options: Unpack[AddOptions]
    ) -> Result: ...
    @overload
    def __call__(
        self, model: ClassTaking[Payload], payload: Given[Payload], **options: Unpack[AddOptions]
    ) -> Result: ...
    @overload
    def __call__(
        self, model: FunctionTaking[Payload], payload: Given[Payload], **options: Unpack[AddOptions]
    ) -> Result: ...
    @overload
    def __call__(
        self,
        model: ClassTaking[list[Payload]],
        payload: Given[Payload],
        **options: Unpack[AddOptions],
    ) -> Result: ...
    @overload
    def __call__(
        self,
        model: FunctionTaking[list[Payload]],
        payload: Given[Payload],
        **options: Unpack[AddOptions],
    ) -> Result: ...
    @overload
    def __call__(
        self, model: TakesNothing, payload: None = None, **options: Unpack[AddOptions]
    ) -> Result: ...


class Schedule(Protocol[Result]):
    """Stores a schedule, or replaces the one of that name."""

    @overload
    def __call__(
        self,
        name: str,
        cron: str,
        model: TakesAnything[Task],
        payload: object = None,
        **options: Unpack[ScheduleOptions],
    ) -> Result: ...
    @overload
    def __call__(
        self,
        name: str,
        cron: str,
        model: ClassTaking[Payload],
        payload: Given[Payload],
        **options: Unpack[ScheduleOptions],
    ) -> Result: ...
    @overload
    def __call__(
        self,
        name: str,
        cron: str,
        model: FunctionTaking[Payload],
        payload: Given[Payload],
        **options: Unpack[ScheduleOptions],
    ) -> Result: ...
    @overload
    def __call__(
        self,
        name: str,
        cron: str,
        model: TakesNothing,
        payload: None = None,
        **options: Unpack[ScheduleOptions],
    ) -> Result: ...


def typed_as_add(method: Callable[..., Result]) -> Add[Result]:
    return method


def typed_as_schedule(method: Callable[..., Result]) -> Schedule[Result]:
    return method
