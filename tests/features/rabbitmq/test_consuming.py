"""Each message becomes one task."""

import contextlib

import pytest

from queued.rabbitmq.connection import Broker, Connection
from tests.support.peer import consume, count, kept_body, payloads
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

READING = "reading the broker's queue"
STANDING_BY = "standing by: the broker's queue has another consumer"
FAILING = "cannot take messages from the broker"


def numbered(numbers):
    return [{"n": n} for n in numbers]


def test_a_message_becomes_a_task_and_is_acknowledged(project, peer, start_bridge):
    consume(project, peer, run_category="orders", bind=["order.*"])
    running = start_bridge()
    wait_until(lambda: running.logs(READING))

    peer.send(("a1", {"order": 7}), exchange=peer.exchange, routing_key="order.placed")

    wait_until(lambda: running.wakes)
    (task,) = project.queue.list()
    assert (task.model, task.run_category, task.payload) == ("echo", "orders", {"order": 7})
    origin = {"exchange": peer.exchange, "routing_key": "order.placed", "message_id": "a1"}
    assert task.meta_data == {"rabbitmq": origin}
    running.bridge.stop(30)
    assert (peer.state().consumer_count, peer.state().message_count) == (0, 0)


@pytest.mark.every_database
def test_a_repeat_adds_no_task_even_after_the_first_was_deleted(project, peer, start_bridge):
    consume(project, peer)
    peer.declare()
    ids = ["a", "b" * 255, b"\xff\0"]
    peer.send(*((id_, {"copy": 1}) for id_ in ids * 2))
    bridge = start_bridge().bridge
    bridge.catch_up(30)
    assert payloads(project) == [{"copy": 1}] * 3
    project.queue.cancel(all=True)
    wait_until(lambda: project.queue.cleanup("0s") or count(project) == 0)

    peer.send(*((id_, {"copy": 2}) for id_ in ids), (None, {"n": 1}), (None, {"n": 1}))
    bridge.catch_up(30)

    assert payloads(project) == [{"n": 1}, {"n": 1}]


@pytest.mark.any_database
@pytest.mark.parametrize("period", [0, "1ms"])
def test_a_repeat_after_the_period_is_a_new_task(project, peer, start_bridge, period):
    consume(project, peer, deduplicate_for=period)
    peer.declare()
    peer.send_numbered([1])
    bridge = start_bridge().bridge
    bridge.catch_up(30)
    if period:
        project.queue.cancel(all=True)

    peer.send_numbered([1])
    bridge.catch_up(30)

    assert payloads(project) == numbered([1, 1])


@pytest.mark.any_database
def test_one_message_in_two_queues_is_two_tasks(project, peer, start_bridge):
    queues = {model: peer.bind(name=model) for model in ("invoice", "label")}
    project.configure(rabbitmq={"consume": [{"queue": q, "model": m} for m, q in queues.items()]})
    peer.send(("same", {}), exchange=peer.exchange, routing_key="order.placed")

    start_bridge().bridge.catch_up(30)

    assert sorted(task.model for task in project.queue.list()) == ["invoice", "label"]


@pytest.mark.every_database
def test_bad_messages_are_kept_and_dead_lettered_and_the_rest_go_on(project, peer, start_bridge):
    bad = {
        "text": (b"hello", "not valid JSON"),
        "empty": (b"", "not valid JSON"),
        "list": (b"[1]", "must be a JSON object"),
        "null": (b"null", "must be a JSON object"),
        "nan": (b'{"a": NaN}', "NaN"),
        "latin1": (b'{"a": "\xe9"}', "UTF-8"),
        "deep": (b'{"a":' * 5000 + b"1" + b"}" * 5000, "deeper than the limit"),
        "large": (b'{"a": "' + b"x" * (8 << 20) + b'"}', "8 MiB"),
    }
    dead = peer.declare("dead")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
    consume(project, peer, arguments=arguments)
    running = start_bridge()
    wait_until(lambda: running.logs(READING))

    peer.send(
        ("bom", b'\xef\xbb\xbf{"n": 1}\r\n'),
        ("php", b"[]"),
        *((id_, body) for id_, (body, _) in bad.items()),
        ("escapes", rb'{"n": "\u0000\ud800"}'),
        ("last", b"?"),
    )

    wait_until(lambda: peer.state(dead).message_count == len(bad) + 1)
    running.bridge.catch_up(30)
    added = [task.payload for task in project.queue.list(status="Pending")]
    assert added == [{"n": 1}, {}, {"n": "\0\ud800"}]
    failed = project.queue.list(status="Error")
    assert [task.meta_data["rabbitmq"]["message_id"] for task in failed] == [*bad, "last"]
    for task, (body, words) in zip(failed, bad.values(), strict=False):
        assert (task.final, task.error_type) == (True, "InvalidPayload") and words in task.error
        assert kept_body(project, task) == body
    errors = {entry["message_id"]: entry["error"] for entry in running.logs("message rejected")}
    assert [id_ for id_, (_, words) in bad.items() if words not in errors[id_]] == []
    assert running.logs(FAILING) == []


@pytest.mark.parametrize(
    "body", [bytes(range(256)) * 30_000, b"x" * 16_777_000], ids=["binary", "long text"]
)
@pytest.mark.every_database
def test_a_body_that_no_row_can_take_is_kept_in_parts(project, peer, start_bridge, body):
    """The text is only too long for MariaDB."""
    consume(project, peer)
    peer.declare()
    peer.send(("big", body), ("next", {"n": 1}))

    start_bridge()

    wait_until(lambda: project.queue.count(status="Pending"))
    parts = project.queue.list(status="Error")
    assert b"".join(kept_body(project, part) for part in parts) == body


@pytest.mark.every_database
def test_a_bad_message_fails_once_like_any_task_and_runs_only_when_repaired(project, peer):
    project.configure(defaults={"on_failure": "echo"})
    consume(project, peer, model="block")
    project.open_gate()
    peer.declare()
    project.start()
    queue = project.queue

    peer.send(("a", b'{"order": 7'), ("a", b'{"order": 7'), ("a", {"order": 8}))

    (corrected,) = wait_until(lambda: queue.list(model="block", status="Complete"))
    (bad,) = queue.list(status="Error")
    (report,) = queue.list(model="echo")
    assert (report.payload["id"], corrected.payload) == (bad.id, {"order": 8})
    edit = project.invoke("edit", bad.id, "--set", "order=7", exit_code=1)
    assert "not a JSON object" in edit.stderr
    queue.retry(bad.id)
    project.wait_for(bad.id, "Error", number_of_trials=1, error_type="InvalidPayload")
    assert queue.document(bad.id) == '{"order": 7'
    assert bad.id not in project.starts()
    project.sql("UPDATE queue SET payload = '{}' WHERE id = :id", id=bad.id)
    queue.retry(bad.id)
    project.wait_for(bad.id, "Complete")


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_order_is_kept_among_several_processors_and_across_a_handover(
    project, peer, start_bridge, kind
):
    consume(project, peer)
    peer.declare(**{"x-queue-type": kind})
    peer.send(*((None, {"n": n}) for n in range(1000)))
    everyone = [start_bridge() for _ in range(3)]

    (first,) = wait_until(lambda: [r for r in everyone if r.wakes], interval=0.001)
    first.bridge.stop(30)
    peer.send(*((None, {"n": n}) for n in range(1000, 1200)))

    wait_until(lambda: count(project) >= 1200)
    assert payloads(project) == numbered(range(1200))
    assert sum(len(running.logs(READING)) for running in everyone) == 2


@pytest.mark.any_database
def test_catching_up_does_not_wait_for_a_queue_that_another_reads(project, peer, start_bridge):
    consume(project, peer)
    peer.read(peer.declare())
    running = start_bridge()

    running.bridge.catch_up(3600)

    assert running.logs(STANDING_BY)


@pytest.mark.any_database
def test_a_queue_that_may_not_be_declared_is_waited_for(project, peer, start_bridge):
    consume(project, peer, declare=False)
    running = start_bridge()
    (warning,) = wait_until(lambda: running.logs(FAILING))
    assert "no queue" in warning["error"] and "create it" in warning["error"]

    peer.declare()
    peer.send_numbered([1])

    wait_until(lambda: payloads(project) == numbered([1]))


@pytest.mark.any_database
def test_a_deleted_queue_is_declared_again(project, peer, start_bridge):
    consume(project, peer)
    running = start_bridge()
    wait_until(lambda: running.logs(READING))

    peer.channel.queue_delete(peer.inbox)

    wait_until(lambda: len(running.logs(READING)) == 2)
    peer.send_numbered([1])
    wait_until(lambda: payloads(project) == numbered([1]))


def test_leaving_a_quorum_queue_with_deliveries_under_way_keeps_its_order(peer):
    peer.declare(**{"x-queue-type": "quorum"})
    peer.send_numbered(range(700))
    arrived = []
    with contextlib.closing(Connection(Broker(peer.url))) as connection:
        connection.open()
        connection.call("basic_qos", prefetch_count=200)
        connection.consume(peer.inbox, lambda *message: arrived.append(message))
        connection.expect(lambda: len(arrived) == 200, 30)
        connection.channel.basic_ack(200, multiple=True)
    wait_until(lambda: peer.state().consumer_count == 0)

    rest = peer.read(peer.inbox)

    wait_until(lambda: len(rest) == 500)
    assert [message.body for message in rest] == numbered(range(200, 700))


def test_messages_that_the_database_refused_go_back_in_order(project, peer, start_bridge):
    consume(project, peer)
    peer.declare()
    first = start_bridge()
    wait_until(lambda: first.logs(READING))
    project.sql("ALTER TABLE queue RENAME TO away")

    peer.send_numbered(range(300))
    wait_until(lambda: first.logs(FAILING))
    first.bridge.stop(30)
    wait_until(lambda: peer.state().message_count == 300)

    project.sql("ALTER TABLE away RENAME TO queue")
    start_bridge().bridge.catch_up(30)
    assert payloads(project) == numbered(range(300))


@pytest.mark.servers_only
def test_a_processor_cut_off_from_the_database_leaves_the_queue_to_another(
    project, peer, start_bridge
):
    consume(project, peer)
    project.queue.list()
    with Proxy(project.database_url) as proxy:
        project.configure(database_url=proxy.url, processor={"lease": 1})
        cut_off = start_bridge()
        wait_until(lambda: cut_off.logs(READING))
        project.configure(database_url=project.database_url)
        start_bridge()

        proxy.refuse()
        peer.send_numbered(range(3))

        wait_until(lambda: payloads(project) == numbered(range(3)))
