"""Storing the tasks that messages become."""

from collections.abc import Iterable

from queued.model.new_task import NewTask
from queued.store import adding
from queued.store.database import Database
from queued.store.session import Session


def add_from_broker(session: Session, database: Database, tasks: Iterable[NewTask]) -> None:
    """In order, without the repeats, which the table's trigger discards.

    Nobody asks for the ids, so tasks with a unique_key need no statement each.
    """
    for chunk in adding.chunks(tasks):
        database.backend.insert_tasks(session, tuple(sorted(set().union(*chunk))), chunk)
    database.notify(session)
