"""Empties the tables, as a framework does with its own between tests."""

from sqlalchemy import delete

from queued.store import tables
from queued.store.session import Session


def clear(session: Session) -> None:
    """Delete every row, except those that say which migrations have run."""
    for table in tables.metadata.tables.values():
        if table is not tables.migrations:
            session.run(delete(table))
