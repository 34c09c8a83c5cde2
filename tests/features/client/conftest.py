"""The tests of a module share one database, which each finds empty."""

from datetime import UTC, datetime, timedelta

import pytest

TABLES = ("queue", "queue_keys", "queue_trials", "queue_pauses", "queue_outbox", "orders")


@pytest.fixture(scope="module")
def shared_project(module_project):
    module_project.configure(
        categories={"held:*": {"on_error": "hold"}, "shut": {"windows": [_closed_window()]}}
    )
    module_project.queue.count()  # creates the tables
    module_project.sql("CREATE TABLE orders (id integer)")
    return module_project


@pytest.fixture
def project(shared_project):
    for table in TABLES:
        shared_project.sql(f"DELETE FROM {table}")
    return shared_project


def _closed_window():
    return f"{datetime.now(UTC) + timedelta(days=3):%a} 10:00-11:00"
