"""docs/checkpoints.md and its example do what they say."""

import shutil

import pytest

from queued import testing
from tests.support.manual import blocks, run_console, stale_excerpts
from tests.support.project import REPOSITORY


@pytest.fixture
def project(project):
    shutil.copy(REPOSITORY / "examples/orders/orders.py", project.path)
    project.configure(imports=["orders"])
    return project


@pytest.mark.any_database
def test_the_walk_through_runs(project):
    assert stale_excerpts("checkpoints.md") == []
    run_console(project, *blocks("checkpoints.md", language="console"))


def test_the_example_ships_a_paid_order_and_voids_an_unpaid_one(project, queue):
    for order in 7, 8:
        queue.add("shop.fulfil", {"id": order, "total": "19.90"})
    with project.engine.begin() as connection:
        connection.exec_driver_sql(blocks("checkpoints.md", language="sql")[0].text)

    with project._forgetting_imports():
        assert [task.result for task in testing.drain(queue)] == ["shipped", "unpaid"]
