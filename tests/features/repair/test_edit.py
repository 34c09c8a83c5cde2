"""Tests `queue edit` and `Queue.edit`."""

import asyncio
import tracemalloc

import pytest

from queued import AsyncQueue, InvalidInput, Processor, TaskNotFound
from queued.payloads.keys import KeyEdits
from queued.store.queries import scanning
from queued.store.tasks import claiming

SERVICES = """
    from queued import service

    @service("repair.echo")
    def echo(payload):
        return payload
"""


def stamp(payload):
    return {**payload, "v": payload.get("v", 0) + 1}


def payloads(queue):
    return [task.payload for task in queue.list()]


@pytest.mark.every_database
def test_only_the_payloads_of_tasks_that_are_not_running_change(project, queue):
    statuses = ["Pending", "Error", "Cancelled", "Processing", "Complete"]
    ids = [queue.add("m", {"order_id": 7, "junk": 1}) for _ in statuses]
    for task_id, status in zip(ids, statuses, strict=True):
        project.sql("UPDATE queue SET status = :s WHERE id = :id", s=status, id=task_id)
    before = queue.list()
    text = """a'b"; --\\ é😀\0"""
    edit = "edit", "--model", "m", "--rename", "order_id=order.id", "--unset", "junk"
    edit += "--set", r'''note="a'b\"; --\\ é😀\u0000"'''
    assert 'It would have: {"order": {"id": 7}' in project.invoke(*edit, "--dry-run").stdout
    assert queue.list() == before
    assert project.report(*edit)["ids"] == ids[:3]
    after = queue.list()
    assert payloads(queue)[:3] == [{"order": {"id": 7}, "note": text}] * 3
    assert [task.status for task in after] == statuses
    assert after[3:] == before[3:]
    assert "3 tasks needed no change" in project.invoke(*edit).stdout
    refused = project.invoke("edit", ids[0], ids[3], "--set", "n=1", exit_code=1)
    assert f"Task {ids[3]} is Processing" in refused.stderr
    old = [each["payload"] for each in project.report("show", ids[0])["old_payloads"]]
    assert old == [before[0].payload, after[0].payload]
    assert '{"order_id": 7, "junk": 1}' in project.invoke("show", ids[0]).stdout


@pytest.mark.every_database
def test_odd_payloads_keep_their_digits_or_are_reported(project, queue):
    queue.count()
    for text in '{"a": 1.10, "b": 0.12345678901234567890123}', None, "{oops", "[1]":
        project.sql("INSERT INTO queue (model, payload) VALUES ('m', :p)", p=text)
    done = project.invoke("edit", "--all", "--set", "c=2.50", exit_code=1)
    assert "not a JSON object: 3, 4" in done.stderr
    assert [text for (text,) in project.sql("SELECT payload FROM queue ORDER BY id")] == [
        '{"a":1.10,"b":0.12345678901234567890123,"c":2.50}',
        '{"c":2.50}',
        "{oops",
        "[1]",
    ]


@pytest.mark.every_database
def test_a_bad_result_for_the_last_task_changes_none(project, queue, monkeypatch):
    monkeypatch.setattr(scanning, "_ROWS_PER_STEP", 2)
    ids = queue.add_many({"model": "m", "payload": {"n": n}} for n in range(5))
    before = payloads(queue)
    for bad in None, [1], {"x": float("nan")}, {"x": object()}, {"x": "x" * 9_000_000}:
        with pytest.raises(InvalidInput, match=f"task {ids[-1]}, so nothing has changed"):
            queue.edit(lambda p, bad=bad: bad if p["n"] == 4 else stamp(p), all=True)
    with pytest.raises(ZeroDivisionError) as raised:
        queue.edit(lambda p: {"n": 1 / (4 - p["n"])}, all=True)
    assert f"task {ids[-1]}" in raised.value.__notes__[0]
    with pytest.raises(TaskNotFound):
        queue.edit(stamp, [*ids, 999])
    with pytest.raises(InvalidInput, match="say which tasks"):
        queue.edit(stamp)
    assert queue.edit(stamp, []).ids == []
    assert payloads(queue) == before
    assert project.sql("SELECT * FROM queue_edits") == []


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["1"], "say what to change"),
        (["--set", "a=1"], "say which tasks"),
        (["1", "--set", "a=DHL"], "text needs quotes"),
        (["1", "--set", "a"], "write KEY=JSON"),
        (["1", "--set", "a=NaN"], "not JSON"),
        (["1", "--set", "a.x=1"], '"a" is not an object'),
        (["1", "--set", "x." * 2000 + "x=1"], "nested deeper"),
        (["1", "--unset", "a=1"], "is not a key"),
        (["1", "--rename", "a="], "is not a key"),
        (["1", "--rename", "a=b"], 'both "a" and "b"'),
    ],
)
def test_a_bad_command_says_why(project, queue, arguments, message):
    queue.add("m", {"a": 1, "b": 2})
    assert message in project.invoke("edit", *arguments, exit_code=2).stderr
    assert payloads(queue) == [{"a": 1, "b": 2}]


@pytest.mark.parametrize(
    ("edits", "before", "after"),
    [
        (KeyEdits([("a", "a.b")]), {"a": 1}, {"a": {"b": 1}}),
        (KeyEdits([("c.id", "id")], ["c"]), {"c": {"id": 1}}, {"id": 1}),
        (KeyEdits([("a.b", "c")]), {"a.b": None}, {"c": None}),
        (KeyEdits([("a", "b")], ["x.y"]), {"b": 1}, {"b": 1}),
        (KeyEdits(settings=[("l.0.n", 2)]), {"l": [{"n": 1}]}, {"l": [{"n": 2}]}),
        (KeyEdits(settings=[("a.b.c", 1)]), {"a": {}}, {"a": {"b": {"c": 1}}}),
    ],
)
def test_keys_may_be_nested(edits, before, after):
    assert edits(before) == after


@pytest.mark.every_database
def test_a_task_that_starts_or_changes_meanwhile_is_skipped(project):
    project.add_services(SERVICES)
    queue = project.queue
    started, changed, left = (queue.add("repair.echo", {"n": n}) for n in range(3))
    with project._forgetting_imports(), Processor(queue) as processor:

        def interfere(payload):
            if payload["n"] == 2:
                assert processor.get_task().id == started
                queue.edit(lambda _: {"theirs": True}, changed)
            return stamp(payload)

        edits = queue.edit(interfere, all=True)
    assert (edits.ids, edits.skipped) == ([left], [started, changed])
    assert payloads(queue) == [{"n": 0}, {"theirs": True}, {"n": 2, "v": 1}]


@pytest.mark.servers_only
@pytest.mark.parametrize("earlier_edits", [0, 1])
def test_an_edit_between_a_cycles_read_and_its_claim_is_what_runs(
    project, monkeypatch, earlier_edits
):
    project.add_services(SERVICES)
    queue = project.queue
    task_id = queue.add("repair.echo")
    for _ in range(earlier_edits):
        queue.edit(stamp, task_id)
    claim = claiming.claim

    def edit_then_claim(transaction, claimant, chosen, *options):
        if any(chosen.values()):
            monkeypatch.undo()
            assert queue.edit(stamp, task_id).ids == [task_id]
        return claim(transaction, claimant, chosen, *options)

    monkeypatch.setattr(claiming, "claim", edit_then_claim)
    with project._forgetting_imports(), Processor(queue) as processor:
        done = processor.execute(processor.get_task())
    assert (done.result, done.number_of_trials) == ({"v": earlier_edits + 1}, 1)


@pytest.mark.every_database
def test_beside_a_processor_each_task_runs_the_payload_that_it_keeps(project):
    project.add_services(SERVICES)
    queue = project.queue
    project.configure(processor={"batch_size": 5})
    project.start()
    ids = queue.add_many({"model": "repair.echo", "payload": {"n": n}} for n in range(300))
    for _ in range(5):
        queue.edit(stamp, all=True)
    project.wait_for(ids[-1], "Complete")
    tasks = queue.list()
    assert [task.result for task in tasks] == payloads(queue)
    assert {task.number_of_trials for task in tasks} == {1}


def test_a_delayed_task_stays_delayed_and_cleanup_takes_old_payloads(project, queue):
    task_id = queue.add("m", delay="1h")

    async def edit():
        async with AsyncQueue(project.database_url) as client:
            return await client.edit(stamp, task_id)

    assert len(asyncio.run(edit())) == 1
    assert queue.details(task_id).waiting_for.reason == "delayed"
    with project.engine.connect() as connection:
        assert queue.edit(stamp, task_id, connection=connection).ids == [task_id]
        connection.rollback()
    assert payloads(queue) == [{"v": 1}]
    queue.cancel(task_id)
    assert queue.cleanup("0s") == 1
    assert project.sql("SELECT * FROM queue_edits") == []


@pytest.mark.any_database
def test_payloads_are_not_kept_in_memory(queue):
    queue.add_stream({"model": "m", "payload": {"text": "x" * 100_000}} for _ in range(400))
    tracemalloc.start()
    try:
        assert len(queue.edit(stamp, all=True)) == 400
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 400 * 100_000 / 3
