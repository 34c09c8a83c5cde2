"""docs/checkpoints.md and its example do what they say."""

import pytest

from tests.support.examples import start_example
from tests.support.manual import blocks, run_console, stale_excerpts
from tests.support.waiting import wait_until


@pytest.mark.any_database
def test_the_saga_ships_one_order_and_undoes_the_other(project, queue):
    assert stale_excerpts("checkpoints.md") == []
    partner = start_example(project, "orders", "partner.py", "PARTNER_URL")
    run_console(project, *blocks("checkpoints.md", language="console"))

    project.start()

    assert queue.wait(1, timeout=60) == "label-7"
    wait_until(lambda: "release order 8" in partner.stdout, timeout=60)
    done = [line.split(" order ") for line in partner.stdout.splitlines()[1:]]
    assert [action for action, order in done if order == "7"] == ["reserve", "charge", "label"]
    assert [action for action, order in done if order == "8"] == ["reserve", "refund", "release"]
    assert (queue.get(2).status, queue.get(2).error_type) == ("Error", "TaskFailed")


def test_the_sql_sends_a_signal(project, queue):
    queue.count()
    with project.engine.begin() as connection:
        connection.exec_driver_sql(blocks("checkpoints.md", language="sql")[0].text)

    assert queue.signal("packed:7") is False
