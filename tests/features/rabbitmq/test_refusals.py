"""The database refuses tasks, or the broker refuses the user."""

import contextlib
import re

import pytest

from tests.support.peer import consume, kept_body, payloads
from tests.support.rabbitmq import PASSWORD
from tests.support.waiting import wait_until

FAILING = "cannot take messages from the broker"
READING = "reading the broker's queue"


@contextlib.contextmanager
def refusing(project, condition="1 = 1"):
    """Have the database refuse the new tasks that meet a condition."""
    if project.database_url.startswith("sqlite"):
        project.sql(
            f"CREATE TRIGGER closed BEFORE INSERT ON queue WHEN {condition} "
            "BEGIN SELECT RAISE(ABORT, 'closed'); END"
        )
        yield
        project.sql("DROP TRIGGER closed")
    else:
        check = condition.replace("NEW.", "")
        project.sql(f"ALTER TABLE queue ADD CONSTRAINT closed CHECK (NOT ({check}))")
        yield
        project.sql("ALTER TABLE queue DROP CONSTRAINT closed")


@contextlib.contextmanager
def locked(project):
    dialect = project.engine.dialect.name
    locks = {"sqlite": "DELETE FROM queue", "postgresql": "LOCK queue IN SHARE MODE"}
    with project.engine.begin() as connection:
        connection.exec_driver_sql(locks.get(dialect, "LOCK TABLES queue READ"))
        yield
        if dialect not in locks:
            connection.exec_driver_sql("UNLOCK TABLES")


@pytest.mark.parametrize("obstacle", [refusing, locked])
def test_no_message_is_fetched_while_no_task_can_be_stored(project, peer, start_bridge, obstacle):
    consume(project, peer)
    project.queue.list()
    peer.declare(**{"x-queue-type": "quorum", "x-delivery-limit": 1})
    peer.send_numbered(range(3))

    with obstacle(project):
        for _ in range(2):
            run = start_bridge()
            wait_until(lambda: run.logs(FAILING))  # noqa: B023
            run.bridge.stop(30)
            assert not run.logs(READING)

    start_bridge().bridge.catch_up(30)
    assert payloads(project) == [{"n": n} for n in range(3)]
    assert project.sql("SELECT min(id) FROM queue") == [(1,)]


def test_messages_that_were_fetched_are_kept_while_every_task_is_refused(
    project, peer, start_bridge
):
    consume(project, peer)
    running = start_bridge()
    wait_until(lambda: running.logs(READING))

    with refusing(project):
        peer.send_numbered(range(3))
        wait_until(lambda: running.logs(FAILING))

    wait_until(lambda: payloads(project) == [{"n": n} for n in range(3)])


@pytest.mark.parametrize(
    ("condition", "kept"),
    [("NEW.payload LIKE '%2}'", [b'{"n": 2}']), ("NEW.meta_data LIKE '%\"m2\"%'", [])],
    ids=["payload", "origin"],
)
@pytest.mark.every_database
def test_a_message_whose_task_alone_is_refused_holds_up_no_other(
    project, peer, start_bridge, condition, kept
):
    consume(project, peer)
    project.queue.list()
    dead = peer.declare("dead")
    peer.declare(**{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead})
    peer.send_numbered(range(4))

    with refusing(project, condition):
        running = start_bridge()
        wait_until(lambda: project.queue.count(status="Pending") == 3)

    added = [task.payload for task in project.queue.list(status="Pending")]
    assert added == [{"n": 0}, {"n": 1}, {"n": 3}]
    assert [kept_body(project, task) for task in project.queue.list(status="Error")] == kept
    assert bool(running.logs("cannot keep a rejected message")) == (not kept)
    (rejected,) = running.logs("message rejected")
    assert rejected["message_id"] == "m2" and "closed" in rejected["error"]
    wait_until(lambda: peer.state(dead).message_count == 1)


@pytest.mark.any_database
def test_the_error_names_the_permissions_and_those_are_enough(project, peer, broker, start_bridge):
    user = peer.exchange
    broker.control("add_user", user, PASSWORD)
    broker.control("set_permissions", user, "^$", "^$", "^$")
    project.configure(rabbitmq={"url": peer.url.replace("shop:", f"{user}:")})
    consume(project, peer, bind=["order.*"])
    peer.declare()
    events = peer.subscribe("shop.*")

    running = start_bridge()

    error = wait_until(lambda: running.logs(FAILING))[0]["error"]
    assert user in error and "configure, write and read permission" in error
    names = f"^{re.escape(peer.exchange)}(\\.wake.*|\\.in)?$"
    broker.control("set_permissions", user, names, names, names)
    wait_until(lambda: running.logs(READING))
    peer.send(("m", {"n": 1}), exchange=peer.exchange, routing_key="order.placed")
    project.queue.publish("shop.opened", {})
    wait_until(lambda: events and payloads(project) == [{"n": 1}])
