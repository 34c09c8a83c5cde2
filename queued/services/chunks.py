"""Makes the list that a service with `chunk` is called with, and each task's outcome afterwards."""

from collections.abc import Callable, Iterator
from typing import Any

from queued.domain import chunks
from queued.domain.execution import RETURNED, Effects, Outcome, OutcomeKind
from queued.errors import CheckpointError, Fail, InvalidInput, InvalidPayload
from queued.formatting import counted
from queued.payloads.values import load_object
from queued.services import outcomes
from queued.services.context import ExecutionContext
from queued.services.task import Task, context_of


class WrongResults(Exception):
    """Fails a chunk whose service has not returned one result for each task."""


class NothingToCall(Exception):
    """Stands in for the call of a chunk in which no payload fits."""


class Chunk:
    """Holds the tasks of one chunk, and what has become of each."""

    def __init__(self, leader: Task) -> None:
        self._context = context = context_of(leader)
        self.tasks: list[Task] = []
        # For each task: where its lane's tasks end, and after which outcomes those go on.
        self._lanes: list[tuple[int, tuple[int, ...]]] = []
        for rows, inherited, goes_on_after in context.members:
            self._lanes += [(len(self.tasks) + len(rows), goes_on_after)] * len(rows)
            for row in rows:
                own = ExecutionContext(row, inherited, context.channel, context.members)
                own.connection, own.caller, own.trace = (
                    context.connection,
                    context.caller,
                    context.trace,
                )
                self.tasks.append(Task(own))
        self.tasks[0] = leader
        # By index, the exceptions that were one task's outcome.
        self.errors: dict[int, BaseException] = {}
        self.has_returned = False
        self._parts: list[Outcome | None] = [None] * len(self.tasks)
        self._called = list(range(len(self.tasks)))

    @property
    def raised(self) -> BaseException | None:
        return next(iter(self.errors.values()), None)

    @property
    def was_called(self) -> bool:
        return bool(self._called)

    def arguments(self, read: Callable[[Task], Any]) -> list[Any]:
        """Return the list for the service. A task whose payload does not fit fails alone."""
        items, called = [], []
        for index in self._in_turn(self._called):
            try:
                items.append(_read(self.tasks[index], read))
                called.append(index)
            except InvalidPayload as error:
                self._fail(index, error, 0)
        self._called = called
        if not called:
            raise NothingToCall
        return items

    def check(self, value: Any) -> None:
        """Raise unless the service has returned None, or a result for each task."""
        count, is_list = len(self._called), isinstance(value, list | tuple)
        if value is not None and not (is_list and len(value) == count):
            given = counted(len(value), "result") if is_list else f"a {type(value).__name__}"
            raise WrongResults(
                f"the service was given {counted(count, 'task')}, and returned {given}; "
                "return None, or a list with a result or an exception for each task, in order"
            )

    def succeeded(self, value: Any, duration: float) -> Outcome:
        """Return the chunk's outcome, given what the service has returned."""
        self._end_tasks()
        self.has_returned = True
        each = duration / len(self.tasks)
        values = dict(zip(self._called, value or [None] * len(self._called), strict=True))
        has_failure = any(isinstance(result, BaseException) for result in values.values())
        # In a transaction, one failure takes back the work of all.
        is_lost = has_failure and self._context.connection is not None
        plain = Outcome(RETURNED, each)
        for index in self._in_turn(self._called):
            result, context = values[index], context_of(self.tasks[index])
            if isinstance(result, BaseException):
                self._fail(index, result, each)
            elif not is_lost:
                is_plain = result is None and not context.messages
                self._parts[index] = plain if is_plain else outcomes.success(context, result, each)
        return Outcome(OutcomeKind.RAISED if is_lost else RETURNED, duration, parts=self._parts)

    def failed(self, whole: Outcome, raised: BaseException) -> Outcome:
        """Return the chunk's outcome, given the failure of its call."""
        self._end_tasks()
        # `Fail` does not say which task is at fault, so it is final only for one that is alone.
        is_unclear = isinstance(raised, Fail) and not isinstance(raised, CheckpointError)
        if is_unclear and len(self._called) > 1:
            whole = whole._replace(kind=OutcomeKind.RAISED)
        for index in self._called[:1]:
            shared = chunks.shared_by_all(whole, self.tasks[index].id, len(self._called))
            for each in self._called:
                self._parts[each] = shared
        return whole._replace(parts=self._parts)

    def _in_turn(self, indexes: list[int]) -> Iterator[int]:
        """Yield the indexes, but not those behind a task whose outcome has stopped its lane."""
        stopped_until = 0
        for index in indexes:
            if index >= stopped_until:
                yield index
                (end, goes_on_after), outcome = self._lanes[index], self._parts[index]
                if outcome and outcome.kind not in (RETURNED, *goes_on_after):
                    stopped_until = end

    def _fail(self, index: int, error: BaseException, duration: float) -> None:
        self._parts[index] = outcomes.failure(error, duration)
        self.errors[index] = error

    def _end_tasks(self) -> None:
        for task in self.tasks:
            context_of(task).end()


def chunk_of(leader: Task) -> Chunk:
    """Return the chunk that a task stands for, which is made on first use."""
    context = context_of(leader)
    chunk: Chunk = context.chunk or Chunk(leader)
    context.chunk = chunk
    return chunk


def as_stored(whole: Outcome) -> Outcome:
    """Return the outcome of a task or a chunk whose worker has stored the successes itself."""
    parts = whole.parts and [
        as_stored(each) if each and each.kind == RETURNED else each for each in whole.parts
    ]
    effects = whole.effects and Effects([], [])
    return whole._replace(result=None, effects=effects, stored=True, parts=parts)


def _read(task: Task, read: Callable[[Task], Any]) -> Any:
    row = context_of(task).row
    try:
        task.payload = load_object(row.payload, "payload")
        if row.meta_data is not None:
            load_object(row.meta_data, "meta_data")
    except InvalidInput as error:
        raise InvalidPayload(error) from None
    return read(task)
