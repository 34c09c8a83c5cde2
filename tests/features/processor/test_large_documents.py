"""What is too large is not read, and much that is large is not read at once."""

import json
import re
import resource
import sys
import tracemalloc
from contextlib import contextmanager

import pytest

from queued.payloads.values import MAX_ERROR_LENGTH, MAX_JSON_BYTES, NOT_READ, storable
from queued.web import create_app
from tests.support.waiting import wait_until

MB = 1_000_000
SERVICES = """
    from probes import note, pass_gate
    from queued import current_task, service

    @service("awaits")
    def awaits(payload):
        return current_task().wait_for("big")

    @service("crowd", shared=True)
    def crowd(payload):
        note("start")
        pass_gate()
"""


def document_of(database, size):
    """SQL for a JSON object with a string of so many bytes."""
    if database == "sqlite":
        return f"""'{{"a":"' || printf('%.*c', {size}, 'x') || '"}}'"""
    return f"""concat('{{"a":"', repeat('x', {size}), '"}}')"""


def insert(project, database, size, column="payload", model="echo", category="big"):
    project.queue.count()  # creates the tables
    project.sql(
        f"INSERT INTO queue (model, run_category, {column})"
        f" VALUES (:model, :category, {document_of(database, size)})",
        model=model,
        category=category,
    )
    return project.sql("SELECT max(id) FROM queue")[0][0]


@contextmanager
def allocating_less_than(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit")
@pytest.mark.without_mariadb  # Its max_allowed_packet is lower.
def test_a_payload_of_300_mb_fails_alone_in_a_processor_of_limited_memory(project, queue, database):
    huge = insert(project, database, 300 * MB)
    queue.pause("big")
    processor = project.start(env={"MALLOC_ARENA_MAX": "2"})
    resource.prlimit(processor.popen.pid, resource.RLIMIT_AS, (1500 * MB, 1500 * MB))

    queue.resume("big")

    assert "8 MiB" in project.wait_for(huge, "Error", error_type="InvalidPayload").error
    project.wait_for(queue.add("echo", run_category="big"), "Complete")
    assert "unavailable" not in processor.stderr


@pytest.mark.also_on_mysql
@pytest.mark.every_database
def test_a_document_or_a_signal_over_the_limit_fails_its_task(project, queue, database):
    project.add_services(SERVICES)
    at_limit = insert(project, database, MAX_JSON_BYTES - len('{"a":""}'))
    payload, meta_data = (
        insert(project, database, MAX_JSON_BYTES, column) for column in ("payload", "meta_data")
    )
    value = document_of(database, MAX_JSON_BYTES)
    project.sql(f"INSERT INTO queue_signals (name, value) VALUES ('big', {value})")
    waiter = queue.add("awaits")

    project.drain()

    assert queue.get(at_limit).status == "Complete"
    for task_id, what in (payload, "payload"), (meta_data, "meta_data"), (waiter, '"big"'):
        task = queue.get(task_id)
        assert task.final and f"{what} is larger than the limit of 8 MiB" in task.error
    assert queue.get(payload).error_type == queue.get(meta_data).error_type == "InvalidPayload"


@pytest.mark.also_on_mysql
@pytest.mark.parametrize("column", ["payload", "meta_data", "result"])
@pytest.mark.every_database
def test_looking_at_a_task_does_not_read_what_is_too_large(project, queue, database, column):
    task_id = insert(project, database, 15 * MB, column)
    project.sql("UPDATE queue SET status = 'Error'")
    browser = create_app(queue, authorize=lambda request: True).test_client()

    def look():
        assert getattr(queue.get(task_id), column) == NOT_READ
        assert getattr(queue.list()[0], column) == NOT_READ
        assert NOT_READ in project.invoke("show", task_id).stdout
        assert NOT_READ in project.invoke("list", "--json").stdout
        assert "Error" in project.invoke("list").stdout
        assert NOT_READ in browser.get(f"/tasks/{task_id}").text
        assert browser.get(f"/tasks/{task_id}/edit").status_code == 200
        assert queue.count(payload={"a": "x"}) == 0

    look()  # imports and compiles
    with allocating_less_than(5 * MB):
        look()
    assert len(queue.document(task_id, column)) > 15 * MB


@pytest.mark.also_on_mysql
@pytest.mark.every_database
def test_a_list_and_a_search_do_not_hold_all_large_payloads_at_once(project, queue):
    queue.add_many({"model": "echo", "payload": {"n": 7, "a": "x" * MB}} for _ in range(20))
    project.invoke("list")

    with allocating_less_than(10 * MB):
        assert queue.count(payload={"n": 7}) == 20
        assert project.invoke("list").stdout.count("xxxx…") == 20


@pytest.mark.any_database
def test_a_shared_worker_takes_only_so_many_large_payloads(project, queue, database):
    project.add_services(SERVICES)
    project.configure(processor={"shared_workers": 1, "workers": 1})
    for number in range(12):
        insert(project, database, 8 * MB, model="crowd", category=f"c{number}")
    project.start()

    wait_until(lambda: len(project.starts()) >= 9)
    project.wait_for(queue.add("echo"), "Complete")

    assert queue.count(status="Processing") == 9
    project.open_gate()
    wait_until(lambda: queue.count(status="Complete") == 13)


def test_a_long_error_says_how_many_characters_were_cut(project, queue):
    task_id = queue.add("fail", {"message": "é" * MB}, max_executions=1)

    project.drain()

    for error in queue.get(task_id).error, queue.history(task_id)[0].error:
        (cut,) = re.findall(r"\[(\d+) characters cut\]", error)
        # The traceback repeats the message.
        assert abs(int(cut) + len(error) - 2 * MB) < 1000


@pytest.mark.parametrize("character", ["x", "\0", "\ud800"], ids=json.dumps)
@pytest.mark.parametrize("length", [MAX_ERROR_LENGTH - 1, MAX_ERROR_LENGTH + 1, MB])
def test_text_that_is_stored_twice_is_cut_once(character, length):
    once = storable(character * length)

    cut = sum(map(int, re.findall(r"\[(\d+) characters cut\]", once)))
    assert once.count(storable(character)) + cut == length
    assert storable(once) == once
