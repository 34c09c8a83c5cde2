"""Gives `Queue.wait` and `AsyncQueue.wait` their steps: when to look, the look, and the result."""

import math
import time
from collections.abc import Iterator
from typing import Any

from queued.client.producer import Producer
from queued.domain.selection import check_id
from queued.domain.task import TaskFailed, TaskRecord, is_final
from queued.errors import QueuedError, TaskNotFound, WaitTimeout
from queued.parsing.times import Duration, parse_duration
from queued.store.external.hosted_database import BorrowedDatabase
from queued.store.queries import search, visibility

_SHORTEST = 0.005
_LONGEST = 0.25


def pauses_until(timeout: Duration | None, task_id: int) -> Iterator[float]:
    """Yield the seconds to sleep before each look, and raise WaitTimeout at the end.

    Each pause is a tenth of the wait so far, so that a quick task is seen quickly.
    """
    seconds = math.inf if timeout is None else parse_duration(timeout)
    start = time.monotonic()

    def pauses() -> Iterator[float]:
        while (waited := time.monotonic() - start) < seconds:
            yield min(max(waited / 10, _SHORTEST), _LONGEST, seconds - waited)
        raise WaitTimeout(
            f"task {task_id} is not final after {seconds:g} s; it stays in the queue, "
            f"and `queue show {task_id}` says what it is waiting for"
        )

    return pauses()


def has_ended(producer: Producer, task_id: int) -> bool:
    """Tell whether a task is final, or raise TaskNotFound."""
    check_id(task_id)
    with producer.ready().session() as session:
        state = search.state(session, task_id)
    if state is None:
        raise TaskNotFound(task_id)
    return is_final(*state)


def is_wait_over(producer: Producer, task_id: int) -> bool:
    """Tell whether a task is final. Raise if the caller's transaction would never see it so."""
    if has_ended(producer, task_id):
        return True
    database = producer.database
    if isinstance(database, BorrowedDatabase) and database.host.in_transaction():
        with database.session() as session:
            is_cut_off = visibility.is_cut_off(session, database.own_session, task_id)
        if is_cut_off and not has_ended(producer, task_id):
            raise QueuedError(
                f"task {task_id} cannot be seen to end while this transaction is open; wait for it "
                "after the atomic block or, in a test, call queued.testing.drain(queue) first"
            )
    return False


def result_of(task: TaskRecord) -> Any:
    """Return a final task's result, or raise TaskFailed."""
    if task.status != "Complete" or task.result_lost:
        raise TaskFailed(task)
    return task.result
