"""Stores the broker's messages that cannot be tasks as final errors."""

from collections.abc import Iterable

from sqlalchemy import select

from queued.domain.execution import Outcome
from queued.domain.new_task import NewTask
from queued.store import shared_rules
from queued.store.database import Database
from queued.store.expressions import json_list, unindexed
from queued.store.session import Session
from queued.store.statements import IDS
from queued.store.tables import flag, q
from queued.store.tasks import adding, lifecycle
from queued.store.transaction import Transaction

# A repeat of a message gets the id of its first task, which has been final.
_NEW = select(q.id).where(IDS, unindexed(q.finished.is_(None) & ~flag(q.replayed)))


def add_failed(
    session: Session, database: Database, tasks: Iterable[tuple[NewTask, Outcome]]
) -> None:
    """Add tasks and fail each for good, which sends its event and adds its `on_failure` task."""
    rules = shared_rules.read(session)
    transaction = Transaction(session, database.backend, rules, session.now())
    for task, outcome in tasks:
        ids = session.values(_NEW, ids=json_list([adding.add(session, task)]))
        lifecycle.finalize(transaction, lifecycle.load(transaction, ids), "Error", outcome)
    database.notify(session)
