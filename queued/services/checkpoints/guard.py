"""Refuses the misuse of records, and remembers what must end a run whatever its service does."""

import sys
from collections.abc import Iterable
from contextvars import ContextVar
from threading import Lock
from typing import NoReturn

from queued.domain.checkpoints import FOREVER, Suspended
from queued.domain.execution import CLEANUP
from queued.errors import CheckpointError, InvalidInput
from queued.payloads.values import check_name
from queued.services.checkpoints.entries import Entry
from queued.services.context import ExecutionContext

# The run whose checkpoint's function is being called here, and that checkpoint's name.
calling: ContextVar["tuple[RunGuard, str] | None"] = ContextVar("queued.call", default=None)


class RunGuard:
    """Decides whether a run may begin another record. Any thread may use it."""

    def __init__(self, context: ExecutionContext) -> None:
        self.ending: BaseException | None = None
        # The methods of `task.aio` whose coroutines were dropped without `await`.
        self.not_awaited: list[str] = []
        self._context = context
        self._lock = Lock()
        # The threads and asyncio tasks in which the suspension has been raised.
        self._suspended: set[object] = set()

    @property
    def outer_checkpoint(self) -> str | None:
        """Return the name of the checkpoint whose function is calling."""
        call = calling.get()
        return call[1] if call and call[0] is self else None

    def refuse_inside(self, member: str) -> None:
        """Raise if a checkpoint's function is calling: a later run would skip that call."""
        if name := self.outer_checkpoint:
            raise CheckpointError(
                f'task.{member} cannot be used inside the function of checkpoint "{name}", '
                "which later runs skip; move it into the service itself"
            )

    def check(self, member: str, name: str, caller: object) -> str:
        """Raise unless the run may begin this record. Return its name as plain text."""
        self.check_access(member)
        context = self._context
        context.refuse_in_chunk(member)
        if context.connection is not None:
            raise CheckpointError(
                f"task.{member} cannot be used in a transactional service, which commits all or "
                "nothing; remove transactional=True, and call a transactional service instead"
            )
        if context.row.phase == CLEANUP:
            raise CheckpointError(f"cleanup cannot use task.{member}; add a task for that work")
        self._check_not_ended(caller)
        if context.is_in_atomic_block and context.is_in_atomic_block():
            self.fail(
                f"task.{member} cannot be used inside an atomic() block, whose rollback would not "
                "undo the record; put the block inside a checkpoint's function, or call a "
                "transactional service"
            )
        if member != "checkpoint":
            self.refuse_inside(member)
        try:
            return check_name(name, f"the name for task.{member}")
        except InvalidInput as error:
            self.fail(str(error))

    def check_access(self, member: str) -> None:
        with self._context.access(member, needs_outcome=True):
            pass

    def suspend(self, entries: Iterable[Entry], callers: Iterable[object]) -> BaseException:
        """End the run until the first of these is over, and return what to raise in the callers."""
        with self._lock:
            for entry in entries:
                assert entry.record
                self.ending = self.ending or Suspended(f'"{entry.name}"')
                if isinstance(self.ending, Suspended):
                    until = FOREVER if entry.record.until is None else entry.record.until
                    self.ending.waits.append((until, entry.kind, entry.name))
            self._suspended.update(callers)
        assert self.ending
        return self.ending

    def fail(self, message: str) -> NoReturn:
        self.end(CheckpointError(message))

    def end(self, error: BaseException) -> NoReturn:
        with self._lock:
            if self.ending is None or isinstance(self.ending, Suspended):
                self.ending = error
        raise error from None

    def final_error(self, raised: BaseException | None) -> BaseException | None:
        """Return what the run has ended with, given what its service raised."""
        ending = self.ending
        if ending is None and raised is None and self.not_awaited:
            return _not_awaited(self.not_awaited[0])
        if not isinstance(ending, Suspended):
            return ending or raised
        if raised is None:
            return _swallowed(ending)
        if isinstance(raised, BaseExceptionGroup):
            return raised.split(Suspended)[1] or ending
        return raised

    def _check_not_ended(self, caller: object) -> None:
        if (ending := self.ending) is None:
            # An exception on its way out drops coroutines too, and must keep its own outcome.
            if self.not_awaited and sys.exception() is None:
                self.end(_not_awaited(self.not_awaited[0]))
            return
        if isinstance(ending, Suspended):
            # A `finally` block may come here while the suspension is on its way out.
            if caller in self._suspended and sys.exception() is None:
                self.end(_swallowed(ending))
            self._suspended.add(caller)
        raise ending


def _not_awaited(member: str) -> CheckpointError:
    return CheckpointError(
        f"task.aio.{member} was called without await, so it did nothing; "
        f"write await task.aio.{member}(...)"
    )


def _swallowed(suspension: Suspended) -> CheckpointError:
    return CheckpointError(
        f"the suspension at {suspension} was swallowed, and the service went on; catch Exception "
        "rather than BaseException (in PHP, Throwable), or raise it again"
    )
