"""The tests of a module share one database, which each finds empty."""

import pytest

from queued import Processor, Queue


@pytest.fixture
def project(module_project):
    module_project.configure(schedules={"nightly": {"cron": "0 3 1 1 *", "model": "echo"}})
    module_project.queue.count()  # creates the tables
    for table in "queue", "queue_stored_schedules", "queue_settings":
        module_project.sql(f"DELETE FROM {table}")
    return module_project


@pytest.fixture
def make_due(project):
    """Put the next tick of every stored schedule years in the past."""
    return lambda: project.sql("UPDATE queue_stored_schedules SET next_at = '2020-01-01 00:00:00'")


@pytest.fixture
def processor(project):
    """A processor that fires schedules whenever it is asked for a task, and never finds one."""
    with Queue(project.database_url) as bare, Processor(bare, categories=["other"]) as processor:
        yield processor
