"""The outbox reaches the broker: whole, in order, and only what was committed."""

import pytest

from tests.support.peer import first_copies, unsent
from tests.support.waiting import wait_until


def publish_numbered(project, numbers):
    with project.engine.begin() as connection:
        for n in numbers:
            project.queue.publish("shop.number", {"n": n}, connection=connection)


def test_a_published_message_is_persistent_json_and_then_leaves_the_outbox(
    project, peer, start_bridge
):
    received = peer.subscribe("order.*")
    body = {"name": "Zoë 🎁", "nul": "\0", "sql": "'; --"}
    message_id = project.queue.publish("order.placé", body)
    assert unsent(project) == 1

    start_bridge()

    (message,) = wait_until(lambda: received)
    assert (message.routing_key, message.body) == ("order.placé", body)
    properties = message.properties
    assert (properties.message_id, properties.delivery_mode) == (message_id, 2)
    assert properties.content_type == "application/json"
    wait_until(lambda: unsent(project) == 0)


@pytest.mark.every_database
def test_a_message_goes_with_the_callers_transaction(project, peer, start_bridge):
    received = peer.subscribe()
    start_bridge()

    with project.engine.connect() as connection:
        for fate in "rollback", "commit":
            connection.begin()
            project.queue.publish("order.placed", {"fate": fate}, connection=connection)
            getattr(connection, fate)()

    assert wait_until(lambda: received)[0].body == {"fate": "commit"}


@pytest.mark.servers_only
def test_a_message_that_commits_after_a_later_one_is_still_sent(project, peer, start_bridge):
    received = peer.subscribe()
    start_bridge()

    with project.engine.begin() as connection:
        project.queue.publish("slow", {}, connection=connection)
        project.queue.publish("quick", {})
        wait_until(lambda: received)

    wait_until(lambda: len(received) == 2)
    assert [message.routing_key for message in received] == ["quick", "slow"]


def test_large_and_small_messages_keep_their_order(project, peer, start_bridge):
    received = peer.subscribe()
    sizes = [1, 5_000, 5_000_000, 2, 3]
    for size in sizes:
        project.queue.publish("blob", "x" * size)

    start_bridge().bridge.stop(30)

    wait_until(lambda: len(received) == len(sizes))
    assert [len(message.body) for message in received] == sizes


@pytest.mark.every_database
def test_several_processors_send_each_message_once_and_in_order(project, peer, start_bridge):
    received = peer.subscribe()
    bridges = [start_bridge().bridge for _ in range(3)]

    for first in range(0, 600, 30):
        publish_numbered(project, range(first, first + 30))
        for bridge in bridges:
            bridge.note_commit()

    wait_until(lambda: len(received) >= 600)
    assert [message.body["n"] for message in received] == list(range(600))


@pytest.mark.any_database
def test_a_poke_sends_without_waiting_for_the_poll(project, peer, start_bridge):
    project.configure(processor={"poll_interval": "1h"})
    received = peer.subscribe()
    bridge = start_bridge().bridge

    for n in range(5):
        project.queue.publish("tick", {})
        bridge.note_commit()
        wait_until(lambda n=n: len(received) == n + 1)


@pytest.mark.any_database
def test_a_message_that_no_queue_wants_is_not_kept(project, peer, start_bridge):
    project.queue.publish("nobody.listens", {})

    start_bridge().bridge.stop(30)

    assert unsent(project) == 0
    peer.channel.exchange_declare(peer.exchange, "topic", durable=True)  # fails if it differs


@pytest.mark.any_database
def test_a_deleted_exchange_is_declared_again(project, peer, start_bridge):
    running = start_bridge()
    project.queue.publish("before", {})
    wait_until(lambda: unsent(project) == 0)

    peer.channel.exchange_delete(peer.exchange)
    project.queue.publish("after", {})

    wait_until(lambda: unsent(project) == 0)
    assert "NOT_FOUND" in running.logs("cannot send to the broker")[0]["error"]


@pytest.mark.any_database
def test_what_a_full_queue_refuses_is_kept_and_sent_later(project, peer, start_bridge):
    queue = peer.bind(**{"x-max-length": 3, "x-overflow": "reject-publish"})
    publish_numbered(project, range(10))

    running = start_bridge()

    (warning,) = wait_until(lambda: running.logs("cannot send to the broker"))
    assert "reject-publish" in warning["error"]
    wait_until(lambda: unsent(project) == 7)
    received = peer.read(queue)
    wait_until(lambda: len(first_copies(received)) == 10)
    assert sorted(message.body["n"] for message in first_copies(received)) == list(range(10))


@pytest.mark.postgresql_only
def test_a_stop_ends_although_others_keep_adding(project, peer, start_bridge):
    received = peer.subscribe()
    bridge = start_bridge().bridge
    # Each removal brings a new message, so the outbox is never empty.
    project.sql(
        "CREATE RULE refill AS ON DELETE TO queue_outbox DO ALSO"
        " INSERT INTO queue_outbox (message_id, routing_key, body) VALUES ('x', 'more', '{}')"
    )
    project.queue.publish("first", {})

    bridge.stop(3600)

    assert wait_until(lambda: received)[0].routing_key == "first"
    assert unsent(project) == 1
