"""Checkpoints in `queued.testing`, their misuse, their limits, and what operators see of them."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

import pytest

from queued import CheckpointError, InvalidInput, QueuedError, WaitTimeout, current_task, testing
from queued.services.checkpoints import tracker
from queued.services.loop import event_loop
from queued.store.tasks import checkpoints as store
from queued.store.tasks import waking
from tests.features.checkpoints.support import add, calls, recorded
from tests.support.dashboard import Visitor, open_app


@pytest.fixture
def drain(project):
    with project._forgetting_imports():
        yield lambda **options: testing.drain(project.queue, **options)


def test_drain_skips_sleeps_and_lets_waits_time_out_but_not_those_without_timeout(project, drain):
    steps = ["sleep", "z", "3d"], ["wait", "a", "6h"], ["call", "x"], ["wait", "b"]
    ids = [add(project, model, *steps) for model in ("sync", "async")]
    assert [task.status for task in drain(skip_delays=False)] == ["Pending"] * 2
    assert recorded(project, ids[0]) == ["z"]
    assert [task.status for task in drain()] == ["Pending"] * 2
    project.queue.signal("b", 2)
    assert [task.result for task in drain()] == [["timed out", ["x", 1], 2]] * 2
    assert calls(project, ids[0]) == ["x"]


def test_many_suspensions_leave_no_history_and_use_no_trial(project, drain):
    task_id = add(project, "sync", *(["sleep", f"day {day}", "1d"] for day in range(105)))
    (task,) = drain()
    assert (task.status, task.number_of_trials) == ("Complete", 1)
    assert project.queue.history(task_id) == []


@pytest.mark.any_database
def test_resuming_reads_all_checkpoints_at_once(project, drain, monkeypatch):
    add(project, "sync", *(["call", f"{n}"] for n in range(20)), ["wait", "go"])
    drain()
    project.queue.signal("go")
    answer, asked = store.answer, []
    monkeypatch.setattr(store, "answer", lambda s, calls: asked.extend(calls) or answer(s, calls))
    assert (drain()[0].status, len(asked)) == ("Complete", 1)


@pytest.mark.every_database
def test_more_signals_and_waits_than_one_cycle_takes_are_all_delivered(project, drain, monkeypatch):
    monkeypatch.setattr(waking, "_WAITS_AT_ONCE", 2)
    monkeypatch.setattr(waking, "_WAITS", waking._WAITS.limit(2))
    for _ in range(5):
        add(project, "sync", ["wait", "go"])
    drain()
    with project.engine.begin() as connection:
        for name in [*map(str, range(201)), "go"]:
            project.queue.signal(name, connection=connection)
    assert [task.status for task in drain(skip_delays=False)] == ["Complete"] * 5


@pytest.mark.every_database
def test_cleanup_keeps_a_signal_that_a_workflow_has_yet_to_read(project, drain):
    project.queue.signal("before")
    time.sleep(0.005)  # SQLite's clock counts milliseconds.
    add(project, "sync", ["wait", "first"], ["wait", "early"])
    drain()
    project.queue.signal("early", 2)
    drain()
    time.sleep(0.005)

    project.queue.cleanup(timedelta(0))

    assert project.sql("SELECT name FROM queue_signals") == [("early",)]
    project.queue.signal("first", 1)
    assert drain()[0].result == [1, 2]
    time.sleep(0.005)
    project.queue.cleanup(timedelta(0))
    assert project.sql("SELECT name FROM queue_signals") == []


@pytest.mark.also_on_mysql
def test_a_large_value_is_stored_once_and_stays_while_a_task_has_received_it(project, drain):
    value, steps = "x" * 50_000, (["wait", "prices"], ["wait", "go"])
    early = [add(project, "sync", *steps) for _ in range(2)]
    drain()
    project.queue.signal("prices", value)
    drain()
    project.queue.cancel(early)
    time.sleep(0.005)
    late = add(project, "sync", *steps)
    drain()

    assert project.sql("SELECT count(value) FROM queue_checkpoints") == [(0,)]
    assert project.queue.cleanup(timedelta(0)) == 2
    project.queue.signal("go", 1)
    assert drain()[0].result == [value, 1]
    first = project.queue.details(late).checkpoints[0]
    assert (first.value, first.timed_out) == (value, False)
    time.sleep(0.005)
    project.queue.cleanup(timedelta(0))
    assert project.sql("SELECT name FROM queue_signals") == []


@pytest.mark.every_database
def test_cleanup_deletes_checkpoints_and_old_signals_but_none_that_is_awaited(project, drain):
    add(project, "sync", ["call", "a"])
    project.queue.signal("old", 1)
    time.sleep(0.005)
    waiting = add(project, "sync", ["wait", "old"], ["wait", "awaited"])
    drain()
    project.queue.signal("awaited", 2)
    project.queue.cleanup("1h")
    assert len(project.sql("SELECT name FROM queue_signals")) == 2

    time.sleep(0.005)  # SQLite's clock counts milliseconds.
    assert project.queue.cleanup(timedelta(0)) == 1
    assert project.sql("SELECT name FROM queue_signals") == [("awaited",)]
    assert project.sql("SELECT DISTINCT task_id FROM queue_checkpoints") == [(waiting,)]
    assert drain()[0].result == [1, 2]


def test_the_command_line_shows_the_timeline_and_sends_the_signal(project, drain):
    task_id = add(project, "sync", ["call", "charge", {"id": 7}], ["wait", "paid\x1b:7"])
    drain()
    shown = project.invoke("show", task_id).stdout
    assert all(words in shown for words in ("Checkpoints", "charge", "waiting for the signal"))
    assert "\x1b" not in shown
    assert "9998" not in shown
    report = project.report("show", task_id)
    assert report["waiting_for"]["reason"] == "signal"
    assert [(each["kind"], each["value"]) for each in report["checkpoints"]] == [
        ("checkpoint", {"id": 7}),
        ("signal", None),
    ]

    assert "not valid JSON" in project.invoke("signal", "paid\x1b:7", "A1", exit_code=2).stderr
    assert project.report("signal", "paid\x1b:7", '"A1"')["sent"] is True
    assert "already" in project.invoke("signal", "paid\x1b:7").stdout
    assert drain()[0].result == [{"id": 7}, "A1"]


@pytest.mark.any_database
def test_the_dashboard_shows_the_timeline_and_sends_the_signal(project, drain):
    steps = ["call", "<b>charge</b>"], ["wait", "paid&7"], ["fail", 1]
    task_id = add(project, "sync", *steps, max_executions=1)
    drain()
    visitor = Visitor(open_app(project.queue))
    visitor.open(f"/tasks/{task_id}")
    assert visitor.texts("#checkpoints li b") == ["<b>charge</b>", "paid&7"]
    visitor.click("Send the signal paid&7")
    visitor.confirm(value='{"by": "hand"}')
    drain(raise_errors=False)
    assert project.queue.details(task_id).checkpoints[1].value == {"by": "hand"}

    visitor.open(f"/tasks/{task_id}")
    visitor.click("Retry from the start")
    visitor.confirm()
    assert recorded(project, task_id) == []


@pytest.mark.any_database
@pytest.mark.parametrize(("name", "value"), [("", 1), ("x" * 256, 1), (7, 1), ("a", object())])
def test_a_signal_with_a_bad_name_or_value_is_refused(queue, name, value):
    with pytest.raises(InvalidInput):
        queue.signal(name, value)


def test_run_takes_recorded_results_and_signals_and_reports_the_calls():
    def fulfil():
        task = current_task()
        task.sleep("z", "3d")
        with pytest.raises(WaitTimeout):
            task.wait_for("never", "1h")
        return task.checkpoint("a", int, 1), task.checkpoint("b", int, 2), task.wait_for("paid")

    run = testing.run(fulfil, checkpoints={"a": 10}, signals={"paid": "A1"})
    assert (run.result, run.checkpoints) == ([10, 2, "A1"], {"b": 2})
    with pytest.raises(QueuedError, match='waits for "paid" without a timeout'):
        testing.run(fulfil)


@dataclass
class Item:
    sku: str


def items() -> list[Item]:
    return [Item("a")]


def misannotated() -> Item:
    return None


def unknown_type() -> "Missing":  # noqa: F821
    raise AssertionError("it must not be called")


async def coroutine() -> Item:
    return Item("b")


def awaitable() -> Awaitable[Item]:
    return coroutine()


def test_results_are_rebuilt_by_their_annotations():
    async def service():
        aio = current_task().aio
        assert await aio.checkpoint("a", items) == [Item("a")]
        assert await aio.checkpoint("b", coroutine) == Item("b")
        assert await aio.checkpoint("c", awaitable) == Item("b")
        assert await aio.checkpoint("d", Item, sku="d") == Item("d")
        assert await aio.checkpoint("e", lambda name, function: name, name=1, function=2) == 1
        assert isinstance(await aio.checkpoint("f", time.time), float)
        assert isinstance(await aio.checkpoint("g", datetime.now), datetime)

    assert len(testing.run(service).checkpoints) == 7


def test_a_coroutine_that_is_awaited_later_or_cancelled_is_not_forgotten():
    async def service():
        aio = current_task().aio
        later = aio.checkpoint("later", int, "2")
        asyncio.create_task(aio.wait_for("never")).cancel()
        await asyncio.sleep(0)
        return [await aio.checkpoint("first", int, "1"), await later]

    assert testing.run(service).result == [1, 2]


def test_an_async_workflow_leaves_nothing_on_the_event_loop():
    async def service():
        aio = current_task().aio
        await asyncio.gather(aio.checkpoint("a", int), aio.checkpoint("b", int))

    before = asyncio.all_tasks(event_loop())
    testing.run(service)
    assert asyncio.all_tasks(event_loop()) <= before


def test_a_name_whose_function_raised_may_be_used_again():
    def service():
        with contextlib.suppress(ValueError):
            current_task().checkpoint("a", int, "x")
        return current_task().checkpoint("a", int, "1")

    assert testing.run(service).result == 1


def test_a_checkpoint_in_a_finally_block_waits_for_the_end_of_the_suspension():
    called = []

    def service():
        try:
            current_task().wait_for("go")
        finally:
            current_task().checkpoint("release", called.append, 1)

    with pytest.raises(QueuedError, match='waits for "go"'):
        testing.run(service)
    assert called == []


def swallow_and_go_on(task):
    with contextlib.suppress(BaseException):
        task.wait_for("go")
    task.checkpoint("ship", pytest.fail)


def catch_the_error(task):
    with contextlib.suppress(Exception):
        task.checkpoint("a", object)


async def forget_await(task):
    task.aio.wait_for("paid")
    await task.aio.checkpoint("ship", pytest.fail, "it went on without the signal")


async def forget_the_last_await(task):
    charge = task.aio.checkpoint("charge", int)
    return bool(charge)


async def swallow_the_cancel(task):
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.gather(task.aio.wait_for("go"))


def wait_twice(task):
    return [task.wait_for("reply") for _ in range(3)]


class Opaque(Mapping):
    __getitem__, __iter__, __len__ = {}.__getitem__, {}.__iter__, {}.__len__


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda t: [t.checkpoint("a", int), t.sleep("a", 1)], '"a" is used twice'),
        (lambda t: t.checkpoint("a", lambda: object()), "has no JSON form"),
        (lambda t: t.checkpoint("a", lambda: "x" * 2**23), "limit of 8 MiB"),
        (lambda t: [t.checkpoint(f"{n}", str, "x" * 999) for n in range(4)], "together larger"),
        (lambda t: [t.checkpoint(f"{n}", int) for n in range(6)], "at most 5 checkpoints"),
        (lambda t: t.checkpoint("a", 7), "without calling it"),
        (lambda t: t.checkpoint(7, int), "must be text"),
        (lambda t: t.checkpoint("a", coroutine), "await task.aio.checkpoint"),
        (lambda t: t.checkpoint("a", misannotated), "does not fit Item"),
        (lambda t: t.checkpoint("a", unknown_type), "outside TYPE_CHECKING"),
        (lambda t: t.checkpoint("a", t.add_child, "echo"), "add_child cannot be used inside"),
        (lambda t: t.checkpoint("a", t.publish, "key", 1), "publish cannot be used inside"),
        (lambda t: t.aio.checkpoint("a", t.add_child, "echo"), "add_child cannot be used inside"),
        (lambda t: t.checkpoint("a", lambda: t.sleep("b", 1)), "sleep cannot be used inside"),
        (lambda t: t.sleep("a", "soon"), "not a duration"),
        (lambda t: t.sleep("a", datetime(2030, 1, 1)), "has no time zone"),
        (swallow_and_go_on, "was swallowed"),
        (swallow_the_cancel, "was swallowed"),
        (wait_twice, 'already received the signal "reply"'),
        (lambda t: t.checkpoint("a", lambda: Opaque()), "would come back changed"),
        (lambda t: t.checkpoint("a", lambda: t.call("b", "echo")), "call cannot be used inside"),
        (lambda t: t.checkpoint("a", lambda: t.undo("b", "echo")), "undo cannot be used inside"),
        (lambda t: [t.undo("a", "echo"), t.call("a", "echo")], '"a" is used twice'),
        (lambda t: t.call("a", "echo", unique_key="k"), "a child takes no unique_key"),
        (lambda t: t.call("a", "echo", dealy=1), 'did you mean "delay"'),
        (lambda t: t.call("a", items), "not decorated with @service"),
        (lambda t: t.call_many("a", ["echo"]), 'a mapping with a "model"'),
        (lambda t: t.call("a", "echo"), "give its result in calls"),
        (forget_await, "wait_for was called without await"),
        (forget_the_last_await, "checkpoint was called without await"),
        (catch_the_error, "has no JSON form"),
    ],
)
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_misuse_says_what_to_change(misuse, words, monkeypatch):
    monkeypatch.setattr(tracker, "MAX_RECORDS", 5)
    monkeypatch.setattr(tracker, "MAX_RECORDED_BYTES", 3500)
    with pytest.raises(CheckpointError, match=words):
        testing.run(lambda: misuse(current_task()), signals={"reply": 1})
