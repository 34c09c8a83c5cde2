"""Runs one phase of a task, and turns its value or exception into an outcome."""

import contextlib
import os
import sys
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from inspect import GEN_CREATED, getgeneratorstate
from time import monotonic
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, NoReturn

from queued.domain.execution import (
    CLEANUP,
    Outcome,
    OutcomeKind,
    Snooze,
)
from queued.errors import Fail, InvalidInput, InvalidPayload, suggest
from queued.formatting import counted
from queued.parsing.patterns import entry_for
from queued.payloads.values import load_object, storable
from queued.services.around import around
from queued.services.baseline import run_isolated
from queued.services.chunks import chunk_of
from queued.services.context import ExecutionContext, running
from queued.services.loop import await_if_needed
from queued.services.outcomes import failure, success
from queued.services.service import Service
from queued.services.task import Task, context_of

_HOW_TO_REGISTER = "; add its module to imports in the configuration, then reload the processor"
_HOOK_FAILED_LATE = (
    "The around_task hook raised this after the service had returned, so the task is not run "
    "again. If its work has been lost, use `queue retry`."
)
_LAZY_TYPES = frozenset({CoroutineType, GeneratorType, AsyncGeneratorType})


# An outcome, and what the service raised. The exception is for callers in the same process.
RunResult = tuple[Outcome, BaseException | None]


class UnknownService(Exception):
    """Fails a task whose model has no registered service."""


class ReturnedFalse(Exception):
    """Fails a task whose `run` or `child_tasks_completed` method returned False."""


class NeverRan(Fail):
    """Fails a task whose service returned its work as a coroutine or a generator, not yet run."""


class Runner:
    """Calls a task's service, inside the around_task hook. It keeps no state between calls."""

    def __init__(
        self, services: dict[str, Service], around_task: Callable[[Task], Any] | None = None
    ) -> None:
        self._services = services
        self._around_task = around_task

    def run(self, task: Task) -> RunResult:
        """Run the task's current phase. Whatever the service raises is returned, not raised."""
        return run_isolated(self.run_here, task)

    def run_here(self, task: Task) -> RunResult:
        """Do as `run`, in a context that the caller has made for this task alone."""
        began = monotonic()
        token = running.set(task)
        service = self._service_for(task.model)
        scope = service and service.scope
        try:
            if scope:
                scope.begin()
            value = self._call_with_hook(self._read_documents(task), task)
            check_return(task, value)
        except BaseException as error:
            return self._failed(task, error, began)
        finally:
            if scope and context_of(task).pid == os.getpid():
                scope.finish()
            running.reset(token)
        outcome = self._succeeded(task, value, began)
        return outcome, chunk_of(task).raised if outcome.parts else None

    def _service_for(self, model: str) -> Service | None:
        services = self._services
        return services.get(model) or services.get(entry_for(services, model) or "")

    def _read_documents(self, task: Task) -> str:
        """Check the task's JSON, and return the phase to run."""
        row = context_of(task).row
        step = row.phase
        if context_of(task).members:
            return step
        try:
            task.payload = load_object(row.payload, "payload")
            if row.meta_data is not None:
                load_object(row.meta_data, "meta_data")
        except InvalidInput as error:
            if step != CLEANUP:
                raise InvalidPayload(error) from None
        return step

    def _call_with_hook(self, step: str, task: Task) -> Any:
        if self._around_task is None:
            return self._wait_for(task, self._call_service(step, task))
        call = partial(self._call_for_hook, step, task)
        return around(self._around_task(task), call, partial(self._wait_for, task))

    def _wait_for(self, task: Task, result: Any) -> Any:
        """Return the result itself, or await it on this thread's event loop."""
        return await_if_needed(result)

    def _call_for_hook(self, step: str, task: Task) -> Any:
        """Call the service and note its return, since the hook may still raise after that."""
        value = self._call_service(step, task)
        if isinstance(value, Awaitable):
            return _note_return_later(value, task)
        context_of(task).has_returned = True
        return value

    def _succeeded(self, task: Task, value: Any, began: float) -> Outcome:
        context = context_of(task)
        end_task(context, None)
        if context.members:
            return chunk_of(task).succeeded(value, monotonic() - began)
        return success(context, value, monotonic() - began)

    def _failed(self, task: Task, error: BaseException, began: float) -> RunResult:
        context = context_of(task)
        if context.checkpoints and context.pid == os.getpid():
            context.checkpoints.forget_failures(error)
        end_task(context, error)
        if context.checkpoints:
            error = context.checkpoints.final_error(error) or error
        raised = _unwrapped(error)
        outcome = failure(raised, monotonic() - began)
        is_done = context.has_returned and context.connection is None
        if is_done and outcome.kind == OutcomeKind.RAISED:
            # A retry would repeat the work. A success would be wrong if the hook was to commit it.
            text = storable(f"{outcome.error}\n\n{_HOOK_FAILED_LATE}")
            outcome = outcome._replace(kind=OutcomeKind.FAILED_PERMANENTLY, error=text)
        if outcome.error_type and (context.children or context.messages):
            outcome = outcome._replace(error=storable(f"{outcome.error}\n\n{_discarded(context)}"))
        if context.members:
            chunk = chunk_of(task)
            return chunk.failed(outcome, raised), raised if chunk.was_called else chunk.raised
        return outcome, raised

    def _call_service(self, step: str, task: Task) -> Any:
        """Call the service, and return its value, which is an awaitable if it is async."""
        if (service := self._service_for(task.model)) is None:
            remedy = suggest(task.model, self._services) or _HOW_TO_REGISTER
            raise UnknownService(f'no service "{task.model}" is registered{remedy}')
        value = service.call(step, task)
        if value is None or not service.false_is_failure(step):
            return value
        if isinstance(value, Awaitable):
            return _refuse_false_later(value, step)
        return _refuse_false(value, step)


def check_return(task: Task, value: Any) -> None:
    """Raise if a service has returned although its work is not done."""
    context = context_of(task)
    context.check_return()
    if type(value) in _LAZY_TYPES:
        _refuse_unstarted(value)
    if context.members:
        chunk_of(task).check(value)


def _refuse_unstarted(value: Any) -> None:
    if isinstance(value, CoroutineType):
        value.close()
        raise NeverRan(f"the service returned {value.__name__}() without awaiting it; add await")
    # A generator expression is a result, and the code around it has run.
    is_started = isinstance(value, GeneratorType) and getgeneratorstate(value) != GEN_CREATED
    if not is_started and value.__name__ != "<genexpr>":
        raise NeverRan(
            f"the service returned the generator {value.__name__}(), whose code never ran; "
            "return instead of yield, or make it a list"
        )


async def _note_return_later(value: Awaitable[Any], task: Task) -> Any:
    result = await value
    context_of(task).has_returned = True
    return result


def end_task(context: ExecutionContext, raised: BaseException | None) -> None:
    """End a task whose service has returned or raised, before its outcome is built."""
    if context.pid != os.getpid():
        _exit_forked_child(raised)
    context.end()


def _exit_forked_child(raised: BaseException | None) -> NoReturn:
    """End a service's forked child as Python would. It must neither report nor commit."""
    code = raised.code if isinstance(raised, SystemExit) else raised
    with contextlib.suppress(Exception):
        if raised is not None and not isinstance(code, int | None):
            traceback.print_exception(raised)
        sys.stdout.flush()
    os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def _discarded(context: ExecutionContext) -> str:
    """Say what a failed step had added, which is stored only with a success."""
    children, messages = len(context.children), len(context.messages)
    added = [counted(children, "child", "children")] if children else []
    added += [counted(messages, "message")] if messages else []
    return (
        f"This step had added {' and '.join(added)}, which it has discarded by failing."
        " To undo work after a failure, record task.undo before that work."
    )


def _refuse_false(value: Any, step: str) -> Any:
    if value is False:
        raise ReturnedFalse(f"{step} returned False")
    return value


async def _refuse_false_later(value: Awaitable[Any], step: str) -> Any:
    return _refuse_false(await value, step)


def _unwrapped(error: BaseException) -> BaseException:
    """Take Fail or Snooze out of a TaskGroup's exception group, unless it has other errors."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    inner = [_unwrapped(each) for each in error.exceptions]
    if all(isinstance(each, Fail | Snooze) for each in inner):
        # A Fail goes first, and then a Snooze that closes the limit.
        return min(inner, key=lambda each: 2 - bool(each.limit) if isinstance(each, Snooze) else 0)
    return error
