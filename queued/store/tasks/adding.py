"""Inserts new tasks."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from queued.domain.new_task import NewTask
from queued.store.database import Database
from queued.store.session import Session
from queued.store.tasks import debouncing

_CHUNK_TASKS = 2000
_CHUNK_BYTES = 8 * 1024 * 1024
_UNUSED_ID = -(2**31)


def add(session: Session, task: NewTask, channel: str | None = None) -> int:
    """Insert a task, and return its id or that of the task that holds its unique_key.

    The same statement notifies `channel`, if one is given. A debounced task needs a transaction,
    and notifies nobody.
    """
    if "debounce" in task:
        return debouncing.add(session, task)
    return session.backend.add_task(session, task, channel)


def add_all(session: Session, tasks: Iterable[NewTask]) -> list[int]:
    """Insert tasks in order, a chunk at a time, and return their ids."""
    ids: list[int] = []
    for has_key, run in groupby(tasks, lambda task: "unique_key" in task):
        for chunk in chunks(run):
            ids += [add(session, task) for task in chunk] if has_key else _insert(session, chunk)
    return ids


def _insert(session: Session, chunk: list[NewTask]) -> list[int]:
    return session.backend.insert_tasks(session, tuple(sorted(set().union(*chunk))), chunk)


def lock_unique_keys(session: Session, tasks: Sequence[NewTask]) -> None:
    """Lock the free keys of a batch in sorted order, so that two batches cannot deadlock."""
    unique = (task for task in tasks if "unique_key" in task and "debounce" not in task)
    wanted = {(task["unique_key"], task["model"]) for task in unique}
    if len(wanted) > 1:
        session.backend.lock_free_keys(session, sorted(wanted))


def chunks(tasks: Iterable[NewTask]) -> Iterator[list[NewTask]]:
    """Split tasks into lists that are small enough for one statement."""
    chunk = []
    size = 0
    for task in tasks:
        chunk.append(task)
        size += len(task.get("payload", "")) + len(task.get("meta_data", ""))
        if len(chunk) >= _CHUNK_TASKS or size >= _CHUNK_BYTES:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def check_can_add(session: Session, database: Database, task: NewTask) -> None:
    """Raise what inserting such a task would raise. The caller must roll back.

    The row has an id of its own, so that it leaves no gap among those of the tasks.
    """
    row = task | {"id": _UNUSED_ID}
    database.backend.insert_tasks(session, tuple(row), [row])


def add_from_broker(session: Session, database: Database, tasks: Iterable[NewTask]) -> None:
    """Insert tasks in order, without the duplicates, which the table's trigger discards.

    Nobody asks for the ids, so tasks with a unique_key need no statement each.
    """
    for chunk in chunks(tasks):
        _insert(session, chunk)
    database.notify(session)
