"""Keeps track of one run's checkpoints, sleeps and waits.

Each operation is a generator, which yields its requests and is sent their answers. `Checkpoints`
runs those on the calling thread, and `AsyncCheckpoints`, in `aio.py`, on an event loop.
"""

import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import date
from threading import Lock, current_thread
from time import monotonic
from typing import Any, NoReturn, TypeVar

from queued.domain import execution
from queued.domain.checkpoints import (
    CHECKPOINT,
    FOREVER,
    MAX_RECORDED_BYTES,
    MAX_RECORDS,
    SIGNAL,
    SLEEP,
    Key,
    Record,
    Stopped,
    Suspended,
)
from queued.domain.execution import CLEANUP
from queued.domain.requests import (
    Answer,
    CheckpointRequest,
    ReadCheckpoints,
    SaveCheckpoint,
    Verdict,
    Wait,
)
from queued.errors import CheckpointError, DatabaseError, InvalidInput, WaitTimeout
from queued.parsing.times import Duration, Moment, parse_duration, parse_instant
from queued.payloads.values import check_name, dump_json, load_json
from queued.services.context import ExecutionContext
from queued.services.payloads import Reader, result_reader

T = TypeVar("T")
Operation = Generator[CheckpointRequest, Answer, T]

# The run whose checkpoint's function is being called here, and that checkpoint's name.
_calling: ContextVar["tuple[Checkpoints, str] | None"] = ContextVar("queued.call", default=None)
_creation = Lock()


def checkpoints_of(context: ExecutionContext) -> "Checkpoints":
    """Return a run's checkpoints, which are made on first use."""
    with _creation:
        if not isinstance(context.checkpoints, Checkpoints):
            context.checkpoints = Checkpoints(context)
        return context.checkpoints


class Checkpoints:
    """Holds what a task has recorded, and which names this run has used. Any thread may use it."""

    def __init__(self, context: ExecutionContext) -> None:
        self.context = context
        # What must end this run, whatever the service does about it.
        self.ending: BaseException | None = None
        # The methods of `task.aio` whose coroutines were dropped without `await`.
        self.not_awaited: list[str] = []
        self._step = context.row.phase
        self._lock = Lock()
        self._records: dict[Key, Record] | None = None
        self._count = self._bytes = 0
        self._used: set[str] = set()
        self._waits: Counter[str] = Counter()
        # The threads and asyncio tasks in which the suspension has been raised.
        self._suspended: set[object] = set()

    # What `Task` calls

    def checkpoint(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        caller = current_thread()
        name, read, text = self._run(self.look_up(name, function, caller))
        if text is None:
            began = monotonic()
            with self.calling(name):
                value = function(*args, **kwargs)
            if isinstance(value, Awaitable):
                getattr(value, "close", lambda: None)()
                remedy = "write await task.aio.checkpoint(...) in an async service"
                self._fail(f'the function of checkpoint "{name}" is async; {remedy}')
            text = self._run(self.save(name, value, monotonic() - began))
        return self.rebuilt(name, read, text)

    def wait(self, kind: str, name: str, limit: Duration | Moment | None) -> Any:
        """Sleep, or wait for a signal."""
        caller = current_thread()
        name, record = self._run(self.begin_wait(kind, name, limit, caller))
        if not record.is_over:
            self.suspend([(name, record)], caller)
        return outcome_of_wait(name, record)

    def refuse_inside(self, member: str) -> None:
        """Raise if a checkpoint's function is calling: a later run would skip that call."""
        if (call := _calling.get()) and call[0] is self:
            raise CheckpointError(
                f'task.{member} cannot be used inside the function of checkpoint "{call[1]}", '
                "which later runs skip; move it into the service itself"
            )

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

    # The operations

    def look_up(
        self, name: str, function: Callable[..., Any], caller: object
    ) -> Operation[tuple[str, Reader, str | None]]:
        """Begin a checkpoint. Returns its name, how to read its result, and that, if recorded."""
        self._check("checkpoint", caller)
        name = self._checked_name(name, "checkpoint")
        if not callable(function):
            self._fail(
                f'checkpoint "{name}" needs a function, not {type(function).__name__}; '
                "pass the function and its arguments without calling it"
            )
        try:
            read = result_reader(function)
        except InvalidInput as error:
            self._fail(f'checkpoint "{name}": {error}')
        record = yield from self._find(self._use(CHECKPOINT, name), CHECKPOINT)
        return name, read, record.value if record else None

    @contextmanager
    def calling(self, name: str) -> Iterator[None]:
        """Mark the call of a checkpoint's function. If that raises, the name may be used again."""
        token = _calling.set((self, name))
        try:
            yield
        except BaseException:
            self._used.discard(name)
            raise
        finally:
            _calling.reset(token)

    def save(self, name: str, value: object, duration: float) -> Operation[str]:
        """Commit a checkpoint's result, and return it as JSON."""
        try:
            text = dump_json(value, f'the result of checkpoint "{name}"')
        except InvalidInput as error:
            self._fail(str(error))
        number = self._add(len(text.encode()))
        task_id = self.context.row.id
        yield from self._ask(SaveCheckpoint(task_id, self._step, name, number, text, duration))
        return text

    def rebuilt(self, name: str, read: Reader, text: str) -> Any:
        try:
            return read(text)
        except InvalidInput as error:
            self._fail(f'checkpoint "{name}": {error}')

    def begin_wait(
        self, kind: str, name: str, limit: Duration | Moment | None, caller: object
    ) -> Operation[tuple[str, Record]]:
        """Begin a sleep or a wait, or look at it again. Returns its name, and how it stands."""
        member = "sleep" if kind == SLEEP else "wait_for"
        self._check(member, caller)
        self.refuse_inside(member)
        name = self._checked_name(name, kind)
        try:
            end = (None, None) if limit is None and kind == SIGNAL else _seconds_or_instant(limit)
        except InvalidInput as error:
            self._fail(f'task.{member}("{name}"): {error}')
        key = self._use(kind, name)
        record = yield from self._find(key, kind)
        if record is None or not record.is_over:
            number = 0 if record else self._add(0)
            answer = yield from self._ask(Wait(self.context.row.id, *key, number, kind, *end))
            record = Record(*answer)
        return name, record

    def suspend(self, waits: list[tuple[str, Record]], caller: object) -> NoReturn:
        """End the run, until the first of these sleeps and waits is over."""
        with self._lock:
            ending = self.ending = self.ending or Suspended(f'"{waits[0][0]}"')
            if isinstance(ending, Suspended):
                for name, record in waits:
                    until = FOREVER if record.until is None else record.until
                    ending.waits.append((until, record.kind, name))
                self._suspended.add(caller)
        raise ending

    def _run(self, operation: Operation[T]) -> T:
        try:
            request = next(operation)
            while True:
                request = operation.send(self.context.channel.ask(request))
        except StopIteration as stop:
            value: T = stop.value
            return value

    def _ask(self, request: CheckpointRequest) -> Operation[Any]:
        self._check_access("checkpoint")
        verdict, value = yield request
        if verdict == Verdict.GO_ON:
            return value
        if verdict == Verdict.BAD_SIGNAL:
            self._fail(f"{value}; correct its row in queue_signals, and retry the task")
        if verdict == Verdict.REFUSED:
            self._end(DatabaseError(f"the checkpoints cannot be read or stored: {value}"))
        if verdict == Verdict.STOP:
            self._end(Stopped(execution.cancelled()))
        self._end(Stopped(execution.interrupted("its trial had lost the task")))

    def _find(self, key: Key, kind: str) -> Operation[Record | None]:
        """Return a record of an earlier run. The first call reads them all."""
        if self._records is None:
            rows = yield from self._ask(ReadCheckpoints(self.context.row.id))
            with self._lock:
                if self._records is None:
                    self._records = {row[:3]: Record(*row[3:]) for row in rows}
                    self._count = len(rows)
                    self._bytes = sum(len((r.value or "").encode()) for r in self._records.values())
        assert self._records is not None
        record = self._records.get(key)
        if record and record.kind != kind:
            self._fail(f'"{key[1]}" is recorded as a {record.kind}; give this {kind} a new name')
        if record is None and self._count >= MAX_RECORDS:
            self._fail(
                f"a task can have at most {MAX_RECORDS:,} checkpoints, sleeps and waits; "
                "divide the work among child tasks"
            )
        return record

    def _add(self, size: int) -> int:
        """Count a new record, and return its number."""
        with self._lock:
            self._count += 1
            self._bytes += size
            number = self._count
        if size and self._bytes > MAX_RECORDED_BYTES:
            self._fail(
                "the results of a task's checkpoints are together larger than the limit of "
                f"{MAX_RECORDED_BYTES >> 20} MiB; store the data elsewhere and return its name"
            )
        return number

    def _use(self, kind: str, name: str) -> Key:
        with self._lock:
            if kind == SIGNAL:
                self._waits[name] += 1
                return self._step, name, self._waits[name]
            if name not in self._used:
                self._used.add(name)
                return self._step, name, 0
        self._fail(
            f'the name "{name}" is used twice in one run; give each checkpoint and sleep a name '
            f'of its own, such as f"{name}:{{item.id}}" in a loop'
        )

    def _check(self, member: str, caller: object) -> None:
        """Raise unless the run may begin another checkpoint, sleep or wait."""
        self._check_access(member)
        if self.context.connection is not None:
            raise CheckpointError(
                f"task.{member} cannot be used in a transactional service, which commits all or "
                "nothing; remove transactional=True, or move that work to a child task"
            )
        if self._step == CLEANUP:
            raise CheckpointError(f"cleanup cannot use task.{member}; add a task for that work")
        if (ending := self.ending) is None:
            # An exception on its way out drops coroutines too, and must keep its own outcome.
            if self.not_awaited and sys.exception() is None:
                self._end(_not_awaited(self.not_awaited[0]))
            return
        if isinstance(ending, Suspended):
            # A `finally` block may come here while the suspension is on its way out.
            if caller in self._suspended and sys.exception() is None:
                self._end(_swallowed(ending))
            self._suspended.add(caller)
        raise ending

    def _check_access(self, member: str) -> None:
        with self.context.access(member, needs_outcome=True):
            pass

    def _checked_name(self, name: str, kind: str) -> str:
        try:
            return check_name(name, f"the name of a {kind}")
        except InvalidInput as error:
            self._fail(str(error))

    def _fail(self, message: str) -> NoReturn:
        self._end(CheckpointError(message))

    def _end(self, error: BaseException) -> NoReturn:
        with self._lock:
            if self.ending is None or isinstance(self.ending, Suspended):
                self.ending = error
        raise error from None


def outcome_of_wait(name: str, record: Record) -> Any:
    """Return what a sleep or a wait that is over gives to the service."""
    if record.kind == SLEEP:
        return None
    if record.value is None:
        raise WaitTimeout(f'the signal "{name}" did not come in time')
    return load_json(record.value, f'the value of the signal "{name}"')


def _seconds_or_instant(limit: Any) -> tuple[float | None, float | None]:
    if isinstance(limit, date):
        return None, parse_instant(limit).timestamp()
    try:
        return parse_duration(limit), None
    except InvalidInput:
        has_year = isinstance(limit, str) and limit.strip()[:4].isdigit() and "-" in limit
        if not has_year:
            raise
    return None, parse_instant(limit).timestamp()


def _not_awaited(member: str) -> CheckpointError:
    return CheckpointError(
        f"task.aio.{member} was called without await, so it did nothing; "
        f"write await task.aio.{member}(...)"
    )


def _swallowed(suspension: Suspended) -> CheckpointError:
    return CheckpointError(
        f"the suspension at {suspension} was swallowed, and the service went on; catch Exception "
        "rather than BaseException, or raise it again, and gather without return_exceptions"
    )
