"""A database, or a service, whose isolation level is stricter than READ COMMITTED."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy

from queued import InvalidInput, service
from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgresql_only

SERVICES = """
    import time

    from probes import note, pass_gate
    from queued import current_task, service

    def level():
        return current_task().connection.exec_driver_sql("SHOW transaction_isolation").scalar()

    service("level", transactional=True)(level)
    service("lax", transactional=True, isolation_level="READ_COMMITTED")(level)
    service("configured", transactional=True)(level)

    @service("increment", transactional=True)
    def increment(payload):
        task = current_task()
        seen = task.connection.exec_driver_sql("SELECT n FROM counter").scalar()
        task.add_child("echo")
        note("start")
        pass_gate(payload["gate"])
        task.connection.exec_driver_sql("UPDATE counter SET n = %s", (seen + 1,))

    @service("report", transactional=True, max_executions=1)
    def report(payload):
        current_task().update_meta("seen", 1)
        current_task().progress(1, 2)
        time.sleep(0.3)  # A processor would store those meanwhile.
        assert not payload

    @service("sibling", transactional=True)
    def sibling(payload):
        note("start")
        pass_gate(payload["gate"])

    @service("parent")
    def parent(payload):
        for gate in payload["gates"]:
            current_task().add_child("sibling", {"gate": gate}, run_category=gate)
"""


@pytest.fixture(scope="module")
def shop(module_project):
    project = module_project
    project.add_services(SERVICES)
    project.configure(services={"configured": {"isolation_level": "Repeatable Read"}})
    project.sql("CREATE TABLE counter AS SELECT 0 AS n")
    name = sqlalchemy.make_url(project.database_url).database
    project.sql(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    project.engine.dispose()
    project.start()
    return project


@pytest.mark.parametrize(
    ("model", "level"),
    [("level", "serializable"), ("lax", "read committed"), ("configured", "repeatable read")],
)
def test_a_service_has_its_own_level_or_the_databases(shop, model, level):
    assert shop.queue.wait(shop.queue.add(model), 60) == level


def test_an_unknown_level_is_refused():
    with pytest.raises(InvalidInput, match="repeatable read"):
        service("any", transactional=True, isolation_level="snapshot")


@pytest.mark.parametrize(("limit", "status", "added"), [(3, "Complete", 2), (1, "Error", 1)])
def test_no_update_is_lost(shop, limit, status, added):
    ((before,),) = shop.sql("SELECT n FROM counter")
    gates = f"first-{limit}", f"second-{limit}"
    # In one commit. An add during the first one's transaction would be a further conflict for it.
    task = {"model": "increment", "max_executions": limit}
    first, second = shop.queue.add_many(
        task | {"payload": {"gate": gate}, "run_category": gate} for gate in gates
    )
    shop.wait_for_start(first)
    shop.wait_for_start(second)

    shop.open_gate(gates[0])
    shop.wait_for(first, "Complete")
    shop.open_gate(gates[1])

    assert shop.wait_for(second, status).number_of_trials == 1
    assert shop.sql("SELECT n FROM counter") == [(before + added,)]
    assert shop.queue.count(parent=second) == added - 1


@pytest.mark.parametrize(("payload", "status"), [({}, "Complete"), ({"fail": 1}, "Error")])
def test_a_tasks_own_updates_are_stored_without_a_conflict(shop, payload, status):
    assert shop.wait_for(shop.queue.add("report", payload), status).meta_data == {"seen": 1}


def test_the_last_child_ends_its_parent_though_its_snapshot_misses_a_siblings_end(shop):
    parent = shop.queue.add("parent", {"gates": ["early", "late"]})
    early, late = wait_until(lambda: shop.queue.list(parent=parent))
    shop.wait_for_start(early.id)
    shop.wait_for_start(late.id)

    shop.open_gate("early")
    shop.wait_for(early.id, "Complete")
    shop.open_gate("late")

    shop.wait_for(parent, "Complete")


def test_a_cancel_whose_snapshot_misses_a_siblings_end_is_refused(shop):
    shop.queue.pause("paused")
    parent = shop.queue.add("parent", {"gates": ["running", "paused"]})
    running, paused = wait_until(lambda: shop.queue.list(parent=parent))
    shop.wait_for_start(running.id)

    with shop.engine.connect() as connection:
        connection.exec_driver_sql("SELECT 1")
        shop.open_gate("running")
        shop.wait_for(running.id, "Complete")
        with pytest.raises(sqlalchemy.exc.OperationalError, match="serialize"):
            shop.queue.cancel(paused.id, connection=connection)
        connection.rollback()
        shop.queue.cancel(paused.id, connection=connection)
        connection.commit()

    wait_until(lambda: shop.queue.get(parent).final)


def test_a_key_whose_holder_is_newer_than_the_snapshot_is_an_error_to_retry(shop):
    with shop.engine.connect() as connection:
        connection.exec_driver_sql("SELECT 1")
        holder = shop.queue.add("echo", unique_key="newer", delay="1h")
        with pytest.raises(sqlalchemy.exc.OperationalError) as error:
            shop.queue.add("echo", unique_key="newer", connection=connection)
        connection.rollback()

        assert error.value.orig.sqlstate == "40001"
        assert shop.queue.add("echo", unique_key="newer", connection=connection) == holder


def test_an_add_of_its_own_that_waited_for_the_key_returns_the_holder(shop):
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND locktype = 'transactionid'"
    with ThreadPoolExecutor() as other, shop.engine.connect() as connection:
        holder = shop.queue.add("echo", unique_key="raced", delay="1h", connection=connection)
        adding = other.submit(shop.queue.add, "echo", unique_key="raced")
        wait_until(lambda: shop.sql(waiting))
        connection.commit()

        assert adding.result() == holder
