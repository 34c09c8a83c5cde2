"""What only MySQL and MariaDB can get wrong. Every test here runs on both."""

import contextlib

import pytest

from queued.store import schema
from queued.store.database import Database


@pytest.fixture
def store(database_url):
    with contextlib.closing(Database(database_url)) as database:
        schema.ensure_tables(database)
        yield database


@pytest.fixture
def producer(project, queue):
    """An application's connection, in a transaction whose snapshot is older than the test."""
    queue.count()
    with project.engine.connect() as connection:
        assert connection.get_isolation_level() == "REPEATABLE READ"
        connection.exec_driver_sql("SELECT count(*) FROM queue")
        yield connection
