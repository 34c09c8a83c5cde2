"""Gives `Task` the methods that make records: checkpoints, sleeps, waits, calls and undos."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack, overload

from queued.domain.checkpoints import SIGNAL, SLEEP

if TYPE_CHECKING:
    from queued.domain.new_task import ChildOptions
    from queued.domain.services import (
        AnyService,
        Given,
        Payload,
        Returning,
        ReturningLater,
    )
    from queued.parsing.times import Duration, Moment
    from queued.services.checkpoints.aio import AsyncCheckpoints
    from queued.services.checkpoints.blocking import Checkpoints
    from queued.services.context import ExecutionContext

P = ParamSpec("P")
T = TypeVar("T")


class WorkflowMethods:
    """Holds the part of `Task` that a workflow uses."""

    _context: ExecutionContext

    def checkpoint(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call a function and commit its result. Later runs get that result without the call."""
        result: T = self._checkpoints.checkpoint(name, function, args, kwargs)
        return result

    def sleep(self, name: str, duration: Duration | Moment) -> None:
        """Suspend the task for a time, or until an instant. It then runs again from the top."""
        self._checkpoints.wait(SLEEP, name, duration)

    def wait_for(self, signal: str, timeout: Duration | Moment | None = None) -> Any:
        """Suspend the task until a signal has come, and return its value or raise WaitTimeout."""
        return self._checkpoints.wait(SIGNAL, signal, timeout)

    @overload
    def call(
        self,
        name: str,
        model: ReturningLater[Payload, T],
        payload: Given[Payload],
        **options: Unpack[ChildOptions],
    ) -> T: ...
    @overload
    def call(
        self,
        name: str,
        model: Returning[Payload, T],
        payload: Given[Payload],
        **options: Unpack[ChildOptions],
    ) -> T: ...
    @overload
    def call(
        self, name: str, model: AnyService, payload: object = None, **options: Unpack[ChildOptions]
    ) -> Any: ...
    def call(self, name: str, model: Any, payload: object = None, **options: Any) -> Any:
        """Add a child once, suspend the task until that is final, and return its result.

        It raises TaskFailed if the child ends as an Error or Cancelled.
        """
        from queued.services.checkpoints.results import picker

        task = {"model": model, "payload": payload, **options}
        return self._checkpoints.call("call", name, [task], picker())

    def call_many(
        self, name: str, tasks: Iterable[Mapping[str, Any]], *, return_errors: bool = False
    ) -> list[Any]:
        """Call tasks that are given as for `add_many`, and return their results in order.

        It raises for the first that has failed, or with `return_errors` lists its TaskFailed.
        """
        from queued.services.checkpoints.results import picker

        pick = picker(bool(return_errors))
        outcomes: list[Any] = self._checkpoints.call("call_many", name, tasks, pick)
        return outcomes

    def undo(
        self, name: str, model: Any, payload: object = None, **options: Unpack[ChildOptions]
    ) -> None:
        """Record a child that is added only if this task ends as a final Error or Cancelled."""
        self._checkpoints.undo(name, {"model": model, "payload": payload, **options})

    @cached_property
    def aio(self) -> AsyncCheckpoints:
        """Return the methods above as coroutines, for an async service."""
        from queued.services.checkpoints.aio import AsyncCheckpoints

        aio = AsyncCheckpoints(self._checkpoints.tracker)
        self._context.finish = aio._finish
        return aio

    @cached_property
    def _checkpoints(self) -> Checkpoints:
        from queued.services.checkpoints.blocking import checkpoints_of

        return checkpoints_of(self._context)
