"""Checkpoints, sleeps and signals under a processor, for each kind of worker and service."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from queued import AsyncQueue
from tests.features.checkpoints.support import (
    KINDS,
    add,
    calls,
    recorded,
    unique,
    wait_for_entry,
    wait_until_suspended,
)
from tests.support.waiting import wait_until

INSERT = "INSERT INTO queue_signals (name, value) VALUES (:name, :value)"


@pytest.mark.parametrize("model", KINDS)
@pytest.mark.every_database
def test_a_process_survives_a_failure_a_wait_and_a_sleep(running, model):
    paid = unique("paid")
    steps = (
        ["call", "a"],
        ["fail", 1],
        ["child"],
        ["wait", paid],
        ["sleep", "z", 0.1],
        ["call", "b"],
    )
    task_id = add(running, model, *steps, max_executions=2)
    details = wait_until_suspended(running, task_id, "signal")
    assert (details.task.status, details.task.number_of_trials) == ("Pending", 1)
    assert details.waiting_for.signal == paid

    assert running.queue.signal(paid, {"reference": "A1"}) is True
    assert running.queue.signal(paid, "later") is False

    task = running.wait_for(task_id, "Complete", number_of_trials=2)
    assert task.result == [["a", 1], {"reference": "A1"}, ["b", 2]]
    assert calls(running, task_id) == ["a", "b"]
    assert recorded(running, task_id) == ["a", paid, "z", "b"]
    assert len(running.queue.history(task_id)) == 1
    assert running.queue.count(parent=task_id) == 1


@pytest.mark.parametrize("model", KINDS)
def test_a_timeout_is_repeated_even_after_the_signal_has_come(running, model):
    paid = unique("paid")
    task_id = add(running, model, ["wait", paid, 0.05], ["wait", paid, "1h"])
    wait_until(lambda: recorded(running, task_id) == [paid, paid])
    running.queue.signal(paid, 7)
    assert running.wait_for(task_id, "Complete").result == ["timed out", 7]


@pytest.mark.every_database
def test_a_signal_reaches_all_that_wait_now_or_later(running):
    go = unique("go")
    early = [add(running, model, ["wait", go]) for model in KINDS]
    for task_id in early:
        wait_until_suspended(running, task_id, "signal")
    running.queue.signal(go)
    late = [add(running, model, ["wait", go]) for model in KINDS]
    assert [running.wait_for(each, "Complete").result for each in early + late] == [[None]] * 8
    assert [running.starts(id=each) for each in late] == [[each] for each in late]


@pytest.mark.every_database
def test_a_signal_between_the_start_of_the_wait_and_the_suspension_is_not_missed(running):
    go, gate = unique("go"), unique("gate")
    task_id = add(running, "sync", ["wait", go], linger=gate)
    wait_for_entry(running, "gate", task_id)
    running.queue.signal(go, 1)
    query = "SELECT 1 FROM queue_signals WHERE name = :name AND delivered IS NOT NULL"
    wait_until(lambda: running.sql(query, name=go))
    running.open_gate(gate)
    assert running.wait_for(task_id, "Complete").result == [1]


@pytest.mark.every_database
def test_a_signal_that_was_delivered_unseen_by_its_wait_is_found_at_the_suspension(running):
    go, gate = unique("go"), unique("gate")
    task_id = add(running, "sync", ["wait", go], linger=gate)
    wait_for_entry(running, "gate", task_id)
    running.sql(
        "INSERT INTO queue_signals (name, value, delivered) VALUES (:name, '1', CURRENT_TIMESTAMP)",
        name=go,
    )
    running.open_gate(gate)
    assert running.wait_for(task_id, "Complete").result == [1]


@pytest.mark.every_database
def test_a_signal_commits_or_rolls_back_with_the_senders_transaction(running):
    go = unique("go")
    task_id = add(running, "sync", ["wait", go])
    wait_until_suspended(running, task_id, "signal")
    with running.engine.connect() as connection:
        assert running.queue.signal(go, "undone", connection=connection)
        connection.rollback()
        assert running.queue.signal(go, "kept", connection=connection)
        assert not running.queue.signal(go, "second", connection=connection)
        connection.commit()
    assert running.wait_for(task_id, "Complete").result == ["kept"]


@pytest.mark.also_on_mysql
def test_a_plain_insert_is_a_signal_and_a_duplicate_is_a_key_violation(running):
    import sqlalchemy

    go, bare = unique("Gö "), unique("bare")
    task_id = add(running, "sync", ["wait", go], ["wait", bare])
    wait_until_suspended(running, task_id, "signal")
    running.sql(INSERT, name=go.lower(), value="0")
    running.sql(INSERT, name=go, value='{"paid": true}')
    running.sql("INSERT INTO queue_signals (name) VALUES (:name)", name=bare)
    assert running.wait_for(task_id, "Complete").result == [{"paid": True}, None]
    with pytest.raises(sqlalchemy.exc.IntegrityError):
        running.sql(INSERT, name=go, value="2")


@pytest.mark.every_database
def test_a_signal_that_is_not_json_fails_its_task_until_it_is_corrected(running):
    go = unique("go")
    task_id = add(running, "sync", ["call", "a"], ["wait", go])
    wait_until_suspended(running, task_id, "signal")
    running.sql(INSERT, name=go, value="A1")
    task = running.wait_for(task_id, "Error", run_at=None)
    assert f'the signal "{go}" is not valid JSON' in task.error

    running.sql("""UPDATE queue_signals SET value = '"A1"' WHERE name = :name""", name=go)
    running.queue.retry(task_id)
    assert running.wait_for(task_id, "Complete").result == [["a", 1], "A1"]


@pytest.mark.every_database
def test_a_large_value_and_a_large_result_arrive_whole(running):
    go, large = unique("go"), "é\0" * 50_000
    task_id = add(running, "shared.async", ["call", "a", large], ["wait", go])
    wait_until_suspended(running, task_id, "signal")
    running.queue.signal(go, large)
    assert running.wait_for(task_id, "Complete").result == [large, large]
    assert [each.value_left_out for each in running.queue.details(task_id).checkpoints] == [
        True
    ] * 2


def test_checkpoints_that_end_together_share_commits(running):
    task_id = running.queue.add("many_at_once")
    assert running.wait_for(task_id, "Complete").result == list(range(200))
    commit_times = {each.finished for each in running.queue.details(task_id).checkpoints}
    assert len(commit_times) < 150


def test_the_async_client_sends_signals(running):
    go = unique("go")
    task_id = add(running, "async", ["wait", go])

    async def send():
        async with AsyncQueue(running.database_url) as queue:
            return await queue.signal(go, [1]), await queue.signal(go)

    assert asyncio.run(send()) == (True, False)
    assert running.wait_for(task_id, "Complete").result == [[1]]


@pytest.mark.parametrize("group", [False, True])
@pytest.mark.parametrize("model", ["side_by_side", "shared.side_by_side"])
def test_checkpoints_beside_a_wait_all_end_before_the_suspension(running, model, group):
    first, second = unique("go"), unique("go")
    task_id = running.queue.add(model, {"signals": [first, second], "group": group})
    wait_until_suspended(running, task_id, "signal")
    expected = ["a", "a again", "b", "b again", "c", "c again"]
    assert sorted(calls(running, task_id)) == expected

    running.queue.signal(second, 2)
    running.queue.signal(first, 1)
    assert running.wait_for(task_id, "Complete").result == [1, 2, "a", "b", "c"]
    assert sorted(calls(running, task_id)) == expected


def test_every_run_gets_the_same_typed_value(running):
    task_id = running.queue.add("typed")
    running.wait_for(task_id, "Complete")
    seen = "[Charge(amount=Decimal('19.90'), at=datetime.date(2026, 1, 31)), {1: (2,)}]"
    assert [entry["values"] for entry in running.journal("seen", id=task_id)] == [seen, seen]


def test_a_hook_has_names_of_its_own_and_its_sleep_uses_no_trial(running):
    task_id = running.queue.add("hooked")
    assert running.wait_for(task_id, "Complete", number_of_trials=1).result == "hook"
    assert calls(running, task_id) == ["run", "hook"]


def test_a_deployment_may_add_remove_and_reorder_checkpoints(running):
    old, new = unique("old"), unique("new")
    running.write("steps", f"call a\ncall b\ncall c\nwait {old}")
    task_id = running.queue.add("deployed")
    wait_until_suspended(running, task_id, "signal")
    running.write("steps", f"call c\ncall new\ncall a\nwait {old}\nwait {new} 0")
    running.queue.signal(old, 1)
    result = running.wait_for(task_id, "Complete").result
    assert result == [["c", 1], ["new", 1], ["a", 1], 1, "timed out"]
    assert calls(running, task_id) == ["a", "b", "c", "new"]


def test_a_sleeping_task_lets_its_category_go_on_ignores_retry_and_can_be_cancelled(running):
    until = datetime.now(UTC).replace(microsecond=0) + timedelta(days=3)
    task_id = add(running, "sync", ["sleep", "z", until.isoformat()], run_category="sleepers")
    running.wait_for(running.queue.add("echo", run_category="sleepers"), "Complete")
    before = wait_until_suspended(running, task_id, "sleep")
    assert before.waiting_for.until == until

    assert not running.queue.retry(task_id, from_start=True)
    assert running.queue.details(task_id) == before
    running.queue.cancel(task_id)
    assert running.queue.get(task_id).status == "Cancelled"


def test_a_deadline_ends_a_wait(running):
    deadline = datetime.now(UTC) + timedelta(seconds=1)
    task_id = add(running, "sync", ["wait", unique("never")], deadline=deadline)
    running.wait_for(task_id, "Error", error_type="DeadlineExceeded")


@pytest.mark.parametrize(("from_start", "expected"), [(False, ["a"]), (True, ["a", "a"])])
@pytest.mark.every_database
def test_retry_keeps_checkpoints_unless_told_otherwise(running, from_start, expected):
    task_id = add(running, "sync", ["call", "a"], ["fail", 1], max_executions=1)
    running.wait_for(task_id, "Error")
    running.invoke("retry", task_id, *["--from-start"] * from_start)
    running.wait_for(task_id, "Complete")
    assert calls(running, task_id) == expected


def test_a_complete_task_runs_again_from_the_start(running):
    task_id = add(running, "sync", ["call", "a"])
    running.wait_for(task_id, "Complete")
    running.queue.retry(task_id, status="Complete")
    assert running.wait_for(task_id, "Complete", number_of_trials=2).result == [["a", 2]]
    running.sql("UPDATE queue SET status = 'Pending' WHERE id = :id", id=task_id)
    assert running.wait_for(task_id, "Complete", number_of_trials=3).result == [["a", 3]]


@pytest.mark.parametrize(
    ("model", "words"), [("swallows", "was swallowed"), ("in_transaction", "transactional")]
)
def test_misuse_is_a_final_error(running, model, words):
    task_id = running.queue.add(model, max_executions=5)
    task = running.wait_for(task_id, "Error", run_at=None, number_of_trials=1)
    assert (task.error_type, words in task.error) == ("CheckpointError", True)


@pytest.mark.every_database
def test_many_signals_race_with_their_waits_and_timeouts(running):
    names = [unique("race") for _ in range(60)]
    ids = []
    for number, name in enumerate(names):
        steps = ["wait", name, number % 4 * 0.01], ["wait on", name]
        ids.append(add(running, KINDS[number % 4], *steps))
        running.queue.signal(names[number - 2], (number - 2) % 60)
    for number, task_id in enumerate(ids):
        result = running.wait_for(task_id, "Complete").result
        assert result in ([number], ["timed out", number])


def test_many_workflows_that_call_finish_on_one_worker(project):
    project.configure(processor={"workers": 1})
    tasks = [{"model": "calls", "payload": {"n": n}, "run_category": f"c:{n}"} for n in range(100)]
    project.queue.add_many(tasks)
    project.drain()
    assert [task.result for task in project.queue.list(model="calls")] == [
        {"n": n} for n in range(100)
    ]


def test_a_sync_checkpoint_that_outlasts_its_timeout_does_not_run_beside_its_retry(project):
    task_id = project.queue.add("slow_call", timeout=1, max_executions=0)
    project.start()
    project.wait_for(task_id, "Complete")
    events = [entry["event"] for entry in project.journal(id=task_id)]
    assert events == ["began", "ended"]
