"""Follows what a client waits for: the end of a task, and the reloads that it has asked for.

`Queue.wait` and `AsyncQueue.wait` share their steps: when to look, the look, and the result.
"""

import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from queued.client.producer import Producer
from queued.domain.selection import check_id
from queued.domain.task import TaskFailed, TaskRecord, is_final
from queued.errors import QueuedError, TaskNotFound, WaitTimeout, suggest
from queued.parsing.times import Duration, parse_duration
from queued.reports.types import Reload
from queued.store.audit import Recorder
from queued.store.database import Database
from queued.store.external.hosted_database import BorrowedDatabase
from queued.store.processors import leases, reloads
from queued.store.processors.leases import ProcessorRow
from queued.store.queries import search, visibility
from queued.store.session import Session

_SHORTEST = 0.005
_LONGEST = 0.25

_POLL_SECONDS = 0.2
_IN_APPLICATION = "it runs in an application's own process, so restart that"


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


class _Request(NamedTuple):
    """Holds a processor as it was registered, and the request that it was sent."""

    processor: ProcessorRow
    number: int


def reload(
    database: Database, name: str | None, recorder: Recorder, *, wait: float | None
) -> list[Reload]:
    """Ask the live processors of that name, or all, and wait so many seconds for their answers."""
    if wait and isinstance(database, BorrowedDatabase) and database.host.in_transaction():
        raise QueuedError(
            "no processor sees the request while this transaction is open; "
            "wait for a reload after the atomic block"
        )
    with database.session() as session:
        now = session.now()
        alive = [each for each in leases.everyone(session) if each.expires > now]
    if not alive:
        raise QueuedError("no processor is running; start `queue processor`")
    if not (chosen := [each for each in alive if name in (None, each.name)]):
        remedy = suggest(name or "", [each.name for each in alive]) or "; see `queue status`"
        raise QueuedError(f'no live processor is named "{name}"{remedy}')
    requests = [_ask(database, each, recorder) for each in chosen if each.workers]
    passed = [_report(each, "skipped", _IN_APPLICATION) for each in chosen if not each.workers]
    if wait is None:
        return [_report(each.processor, "asked") for each in requests] + passed
    give_up = time.monotonic() + wait
    while True:
        requests = [_ask_again_if_new(database, each) for each in requests]
        with database.session() as session:
            found = [_progress(session, each) for each in requests]
        is_open = any(each.state in ("asked", "loading") for each in found)
        if not is_open or time.monotonic() >= give_up:
            return found + passed
        time.sleep(_POLL_SECONDS)


def _ask(database: Database, processor: ProcessorRow, recorder: Recorder) -> _Request:
    def ask(session: Session) -> _Request:
        recorder.note(session)
        return _Request(processor, reloads.ask(session, processor.id))

    return database.write(ask)


def _ask_again_if_new(database: Database, request: _Request) -> _Request:
    """Repeat a request if its process has registered again, as it does after a takeover."""
    old = request.processor
    with database.session() as session:
        registered = leases.everyone(session)
    for each in registered:
        if each.id > old.id and (each.name, each.host, each.pid) == (old.name, old.host, old.pid):
            return _ask(database, each, Recorder(None))
    return request


def _progress(session: Session, request: _Request) -> Reload:
    processor = request.processor
    current = next((each for each in leases.everyone(session) if each.id == processor.id), None)
    answer = reloads.latest_answer(session, processor.id)
    is_seen = answer.number >= request.number
    if is_seen and answer.state != "loading":
        return _report(processor, answer.state, answer.refusal)
    if current is None:
        return _report(processor, "stopped")
    if current.expires <= session.now():
        return _report(processor, "silent", "its lease has run out; restart it")
    return _report(processor, "loading" if is_seen else "asked")


def _report(processor: ProcessorRow, state: str, reason: str | None = None) -> Reload:
    return Reload(processor.name, processor.host, processor.pid, state, reason)
