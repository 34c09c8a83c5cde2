"""Gives a service checkpoints, sleeps, waits, calls and undos that block the calling thread."""

import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from threading import Lock, current_thread
from typing import Any, TypeVar

from queued.services.checkpoints.entries import Entry, ending_failures
from queued.services.checkpoints.guard import calling
from queued.services.checkpoints.tracker import Operation, Tracker
from queued.services.context import ExecutionContext

T = TypeVar("T")

# How long a thread waits for another to replay a record that had ended before its own, and then
# for the service to notice that.
_PATIENCE, _HEAD_START = 1.0, 0.005
_creation = Lock()


def checkpoints_of(context: ExecutionContext) -> "Checkpoints":
    """Return a run's checkpoints, which are made on first use."""
    with _creation:
        if not isinstance(context.checkpoints, Checkpoints):
            context.checkpoints = Checkpoints(context)
        return context.checkpoints


class Checkpoints:
    """Carries out what `Task` is asked for. Any thread may use it."""

    def __init__(self, context: ExecutionContext) -> None:
        self.tracker = Tracker(context)
        self.refuse_inside = self.tracker.guard.refuse_inside
        self.final_error = self.tracker.guard.final_error

    def checkpoint(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tracker = self.tracker
        entry = self._run(tracker.begin_checkpoint(name, function, current_thread()))
        while entry.was_cancelled:
            tracker.pass_cancel(entry)
        if entry.record:
            return self._deliver_in_turn(entry)
        token = calling.set((tracker.guard, entry.name))
        try:
            value = function(*args, **kwargs)
        except Exception as error:
            tracker.note_raised(entry, error)
        finally:
            calling.reset(token)
        if entry.raised is None:
            if isinstance(value, Awaitable):
                getattr(value, "close", lambda: None)()
                remedy = "write await task.aio.checkpoint(...) in an async service"
                tracker.guard.fail(f'the function of checkpoint "{name}" is async; {remedy}')
            self._run(tracker.save_result(entry, value))
        return tracker.deliver(entry)

    def wait(self, kind: str, name: str, limit: object) -> Any:
        """Sleep, or wait for a signal."""
        return self._outcome(self.tracker.begin_wait(kind, name, limit, current_thread()))

    def call(
        self,
        member: str,
        name: str,
        tasks: Iterable[Mapping[str, Any]],
        pick: Callable[[list[Any]], Any],
    ) -> Any:
        return self._outcome(self.tracker.begin_call(member, name, tasks, pick, current_thread()))

    def undo(self, name: str, task: Mapping[str, Any]) -> None:
        self._run(self.tracker.undo(name, task, current_thread()))

    def forget_failures(self, raised: BaseException) -> None:
        """Take back the recorded failures that are ending the trial."""
        self._run(self.tracker.forget(ending_failures(self.tracker.failures, raised)))

    def _outcome(self, beginning: Operation[Entry]) -> Any:
        entry = self._run(beginning)
        if not entry.is_over:
            self._run(self.tracker.look(entry))
        if not entry.is_over:
            raise self.tracker.guard.suspend([entry], [entry.caller])
        return self._deliver_in_turn(entry)

    def _deliver_in_turn(self, entry: Entry) -> Any:
        """Let records that other threads had under way end in the order in which they first did."""
        tracker, ended = self.tracker, entry.ended
        asyncio = sys.modules.get("asyncio")
        if ended and ended != entry.number + 1 and not (asyncio and asyncio._get_running_loop()):
            with tracker.changed:
                tracker.changed.wait_for(lambda: tracker.history.is_next(ended), _PATIENCE)
                tracker.history.skip_to(ended)
            time.sleep(_HEAD_START)
        return tracker.deliver(entry)

    def _run(self, operation: Operation[T]) -> T:
        try:
            request = next(operation)
            while True:
                request = operation.send(self.tracker.context.channel.ask(request))
        except StopIteration as stop:
            value: T = stop.value
            return value
