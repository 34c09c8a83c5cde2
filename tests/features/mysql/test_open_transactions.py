"""An application holds a transaction open at REPEATABLE READ, the servers' default."""

from datetime import timedelta

import pytest

from queued import DatabaseError
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.mariadb_only, pytest.mark.also_on_mysql]

SERVICES = """
    from queued import current_task, service

    @service("parent")
    def parent(payload):
        for gate in payload["gates"]:
            current_task().add_child("block", {"gate": gate}, run_category=gate)
"""


def test_everything_else_goes_on_beside_uncommitted_tasks(project):
    project.add_services(SERVICES)
    project.configure(
        processor={"poll_interval": "1h"},
        categories={"held": {"on_error": "hold"}},
        defaults={"backoff": "10ms", "max_executions": 2},
    )
    queue = project.queue
    queue.count()
    with project.engine.connect() as producer:
        producer.exec_driver_sql("SELECT count(*) FROM queue")
        options = [
            {},
            {"run_category": "held"},
            {"delay": 0.01},
            {"unique_key": "k", "deadline": "2100-01-01T00:00Z"},
        ]
        late = queue.add_many(({"model": "echo", **each} for each in options), connection=producer)
        processor = project.start()

        project.open_gate("default")
        project.wait_for(queue.add("parent", {"gates": ["default"]}), "Complete")
        project.wait_for(queue.add("fail", {"times": 1}, unique_key="j"), "Complete")
        holder, behind = (queue.add(model, run_category="held") for model in ("fail", "echo"))
        project.wait_for(holder, "Error", number_of_trials=2, run_at=None)
        queue.cancel(holder)
        project.wait_for(behind, "Complete")
        queue.pause("default")
        paused = queue.add("echo")
        queue.resume("default")
        project.wait_for(paused, "Complete")
        assert queue.cleanup(timedelta(0)) == 6
        producer.commit()

    for task_id in late:  # No poll comes, so the commit alone has woken the processor.
        project.wait_for(task_id, "Complete")
    assert [line for line in processor.logs() if "database" in line["event"]] == []


def test_an_open_update_of_every_row_loses_no_outcome(project, queue):
    running = queue.add("block")
    project.start()
    project.wait_for_start(running)

    with project.engine.begin() as operator:
        operator.exec_driver_sql("UPDATE queue SET status = 'Pending' WHERE model = 'other'")
        project.open_gate()
        wait_until(lambda: project.journal("end", id=running))

    assert project.wait_for(running, "Complete").number_of_trials == 1


def test_a_cancel_whose_snapshot_misses_a_siblings_end_is_refused(project):
    project.add_services(SERVICES)
    queue = project.queue
    queue.pause("paused")
    parent = queue.add("parent", {"gates": ["running", "paused"]})
    project.start()
    running, paused = wait_until(lambda: queue.list(parent=parent))
    project.wait_for_start(running.id)

    with project.engine.connect() as connection:
        connection.exec_driver_sql("SELECT count(*) FROM queue")
        project.open_gate("running")
        project.wait_for(running.id, "Complete")
        with pytest.raises(DatabaseError, match="try again"):
            queue.cancel(paused.id, connection=connection)
        connection.rollback()
        queue.cancel(paused.id, connection=connection)
        connection.commit()

    wait_until(lambda: queue.get(parent).final)


def test_the_first_use_can_be_in_a_transaction_that_has_read_and_written(project, queue):
    project.sql("CREATE TABLE orders (id integer)")
    with project.engine.connect() as producer:
        producer.exec_driver_sql("SELECT * FROM orders")
        producer.exec_driver_sql("INSERT INTO orders VALUES (7)")
        queue.add("echo", connection=producer)
        producer.rollback()

    assert (queue.count(), project.sql("SELECT * FROM orders")) == (0, [])


def test_a_service_may_ask_for_a_stricter_level(project):
    project.add_services(
        """
        from probes import note, pass_gate
        from queued import current_task, service

        def count_twice(payload):
            count = lambda: current_task().connection.exec_driver_sql("SELECT count(*) FROM orders")
            before = count().scalar()
            note("start")
            pass_gate()
            return count().scalar() - before

        service("usual", transactional=True)(count_twice)
        service("strict", transactional=True, isolation_level="repeatable read")(count_twice)
        """
    )
    project.configure(processor={"workers": 2})
    project.sql("CREATE TABLE orders (id integer)")
    ids = [project.queue.add(model, run_category=model) for model in ("usual", "strict")]
    project.start()
    for task_id in ids:
        project.wait_for_start(task_id)

    project.sql("INSERT INTO orders VALUES (7)")
    project.open_gate()

    assert [project.wait_for(task_id, "Complete").result for task_id in ids] == [1, 0]
