"""Running one step of a task, and saying how it went."""

import os
import traceback
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from contextvars import copy_context
from time import monotonic
from typing import Any

from queued.model import trial
from queued.model.errors import ConfigError, Fail, InvalidInput, InvalidPayload, Snooze, suggest
from queued.model.trial import CLEANUP, RETURNED, Outcome
from queued.model.values import dump_json, load_object, storable
from queued.services.loop import finish
from queued.services.service import Service
from queued.services.task import Task, running

_OUR_FOLDER = os.path.dirname(__file__) + os.sep


class UnknownService(Exception):
    pass


class ReturnedFalse(Exception):
    pass


class Runner:
    def __init__(
        self, services: dict[str, Service], around_task: Callable[[Task], Any] | None = None
    ) -> None:
        self._services = services
        self._around_task = around_task
        # What the latest step raised, for callers in the same process.
        self.raised: BaseException | None = None

    def run(self, task: Task) -> Outcome:
        began, self.raised = monotonic(), None
        try:
            value = self.call(task)
        except BaseException as error:
            self.raised = error
            return failure(error, monotonic() - began)
        result = None if value is None else _stored(value, task)
        effects = (task._children, task._messages) if task._children or task._messages else None
        return Outcome(RETURNED, monotonic() - began, result, None, None, 0.0, effects)

    def call(self, task: Task) -> Any:
        """The step's return value. Its errors pass through."""
        token = running.set(task)
        try:
            if self._around_task is None:
                return self._step(task, None)
            return self._step_within(self._around_task(task), task)
        finally:
            running.reset(token)

    def _step(self, task: Task, context: Any) -> Any:
        head, step = task._head, task._head.next_step
        try:
            task.payload = load_object(head.payload, "payload")
            if head.meta_data is not None:
                load_object(head.meta_data, "meta_data")
        except InvalidInput as error:
            if step != CLEANUP:
                raise InvalidPayload(error) from None
        if (service := self._services.get(head.model)) is None:
            remedy = suggest(head.model, self._services) or "; add its module to imports"
            raise UnknownService(f'no service "{head.model}" is registered{remedy}')
        value = context.run(service.call, step, task) if context else service.call(step, task)
        value = finish(value, context)
        if value is False and service.false_is_failure(step):
            raise ReturnedFalse(f"{step} returned False")
        return value

    def _step_within(self, manager: Any, task: Task) -> Any:
        manager, context = finish(manager), None
        with ExitStack() as stack:
            if isinstance(manager, AbstractContextManager):
                stack.enter_context(manager)
            elif isinstance(manager, AbstractAsyncContextManager):
                # One context, so that the step sees the variables that the hook sets.
                context = copy_context()
                finish(manager.__aenter__(), context)
                stack.push(lambda *details: finish(manager.__aexit__(*details), context))
            else:
                raise ConfigError(
                    f"the around_task hook returned {type(manager).__name__}, not a context "
                    "manager; make it a generator under @contextlib.contextmanager"
                )
            try:
                return self._step(task, context)
            except BaseException as error:
                raised = error
                raise
        # A hook may observe a failure, but not make a success of it.
        raise raised


def failure(error: BaseException, duration: float) -> Outcome:
    if isinstance(error, Snooze):
        return Outcome(trial.SNOOZED, duration, snooze=error.seconds)
    kind = trial.GAVE_UP if isinstance(error, Fail) else trial.RAISED
    return Outcome(kind, duration, None, storable(type(error).__name__), storable(_report(error)))


def _report(error: BaseException) -> str:
    """The message, then the traceback from the service's own code on."""
    details = traceback.TracebackException.from_exception(error)
    while details.stack and _is_plumbing(details.stack[0].filename):
        del details.stack[0]
    return f"{details}\n\n{''.join(details.format())}".strip() if details.stack else str(details)


def _is_plumbing(file: str) -> bool:
    return file.startswith(_OUR_FOLDER) or file.endswith("/asyncio/base_events.py")


def _stored(value: object, task: Task) -> str | None:
    try:
        return dump_json(value, "the result")
    except Exception as error:
        task.log.warning("result dropped", reason=str(error))
        return None
