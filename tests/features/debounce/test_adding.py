"""What a debounced add stores, for each state of the key's holder."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy.ext.asyncio import AsyncSession

from queued import AsyncQueue, InvalidInput, Processor
from queued.testing import drain
from tests.features.client.test_async import engines


def wait_of(task):
    return (task.run_at - task.created).total_seconds()


def test_a_burst_is_one_task_with_the_last_payload(queue, add, ran):
    ids = {add(n, "1h") for n in range(5)}

    assert drain(queue, skip_delays=False) == []
    assert [task.id for task in drain(queue)] == list(ids)
    assert ran == [4]


def test_each_add_sets_the_wait_anew_up_to_the_most(queue, add):
    task_id = add(1, "1h", debounce_max="30m")
    waits = [wait_of(queue.get(task_id))]
    for debounce, most in ("2h", None), ("1m", "3h"), ("5h", "3h"), ("6h", "3h"):
        add(2, debounce, debounce_max=most)
        waits.append(wait_of(queue.get(task_id)))

    assert waits[:3] == pytest.approx([1800, 7200, 60], abs=25)
    assert waits[3:] == pytest.approx([10800, 10800], abs=0.01)


def test_the_most_counts_from_the_first_add(project, queue, add, ran):
    add(1, "1h", debounce_max="5m")
    project.sql("UPDATE queue SET created = '2020-01-01 00:00:00'")
    add(2, "1h", debounce_max="5m")

    drain(queue, skip_delays=False)

    assert ran == [2]


def test_the_deadline_goes_with_the_payload(queue, add):
    soon = datetime.now(UTC) + timedelta(minutes=1)
    task_id = add(1, "1h", deadline=soon, run_category="a", priority=3)

    add(2, "1h", run_category="b")

    task = queue.get(task_id)
    assert (task.payload, task.deadline) == ({"n": 2}, None)
    assert (task.run_category, task.priority) == ("a", 3)


def test_each_model_has_its_own_burst(queue, add):
    first, other = add(1, "1h"), add(2, "1h", model="flaky")

    assert (add(3, "1h"), add(4, "1h", model="flaky")) == (first, other)
    assert [queue.get(each).payload["n"] for each in (first, other)] == [3, 4]


def test_a_ready_holder_gets_the_payload_and_waits_again(queue, add, ran):
    holder = queue.add("index", {"n": 1}, unique_key="product:7")

    assert add(2, "1h") == holder
    assert queue.details(holder).waiting_for.reason == "debounced"
    assert drain(queue, skip_delays=False) == []
    drain(queue)
    assert ran == [2]


def test_a_holder_that_is_parked_gets_the_payload(queue, add, ran):
    holder = add(1)
    queue.pause("default")
    drain(queue)

    assert add(2) == holder
    queue.resume("default")
    drain(queue)
    assert ran == [2]


def test_a_running_holder_is_followed_by_one_task_that_takes_the_key(queue, add, ran):
    first = add(1)
    with Processor(queue) as processor:
        running = processor.get_task()
        second = add(2)
        assert add(3) == queue.add("index", unique_key="product:7") == second != first
        processor.execute(running)
        assert add(4) == second
    drain(queue)

    assert ran == [1, 4]


@pytest.mark.parametrize("added_meanwhile", [False, True])
def test_a_holder_that_is_handed_back(queue, add, ran, added_meanwhile):
    add(1)
    with Processor(queue) as processor:
        assert processor.get_task()
        if added_meanwhile:
            add(2)
    add(3)
    drain(queue)

    assert ran == [3]


@pytest.mark.parametrize("model", ["flaky", "snoozing"])
def test_a_holder_that_waits_to_start_again_keeps_its_payload(queue, add, model):
    first = add(1, model=model)
    drain(queue, skip_delays=False, raise_errors=False)
    before = queue.get(first)

    assert add(2, model=model) == add(3, model=model) != first
    assert queue.get(first) == before
    assert queue.details(first).waiting_for.reason in ("retry", "delayed")


def test_a_holder_that_has_ended_does_not_swallow_an_add(project, queue, add, ran):
    held = queue.add("index", {"n": 1}, unique_key="product:7", unique_for="1h")
    drain(queue)
    cancelled = add(2)
    queue.cancel(cancelled)
    replayed = add(3)
    queue.cancel(replayed)
    queue.retry(replayed)
    deleted = add(4)
    project.sql(f"DELETE FROM queue WHERE id = {deleted}")

    assert held < cancelled < replayed < deleted < add(5)
    drain(queue)
    assert ran == [1, 3, 5]


def test_many_at_once(queue, ran):
    def tasks(*numbers):
        for n in numbers:
            yield {"model": "index", "payload": {"n": n}, "unique_key": f"{n % 2}", "debounce": 60}

    odd, even, again = queue.add_many(tasks(1, 2, 3))
    queue.add_stream(tasks(4, 6))

    assert odd == again != even
    drain(queue)
    assert sorted(ran) == [3, 6]


@pytest.mark.parametrize("kind", ["sqlalchemy", "driver"])
def test_it_shares_the_fate_of_the_callers_transaction(project, queue, add, kind):
    opened = project.engine.connect() if kind == "sqlalchemy" else project.engine.raw_connection()
    mine = opened if kind == "sqlalchemy" else opened.driver_connection
    stored = []
    for n, end in enumerate([mine.rollback, mine.commit, mine.rollback, mine.commit]):
        assert add(-1, connection=mine) == add(n, connection=mine) == add(n, connection=mine)
        end()
        stored.append([task.payload["n"] for task in queue.list()])
    opened.close()

    assert stored == [[], [1], [1], [3]]


def test_the_async_client(project, queue):
    async def main(engine, key):
        options = {"unique_key": key, "debounce": "1h"}
        async with AsyncQueue(engine) as ours, AsyncSession(engine) as mine:
            task_id = await ours.add("index", {"n": 1}, connection=mine, **options)
            assert await ours.add("index", {"n": 2}, connection=mine, **options) == task_id
            await mine.commit()
            assert await ours.add("index", {"n": 3}, **options) == task_id
        await engine.dispose()
        return task_id

    for engine in engines(project):
        assert queue.get(asyncio.run(main(engine, engine.driver))).payload == {"n": 3}


def test_the_command_line(project, queue):
    flags = "--unique", "k", "--debounce", "1h", "--debounce-max", "10m"
    first, second = (project.report("add", "echo", f'{{"n": {n}}}', *flags) for n in (1, 2))

    assert first == second
    task = queue.get(first["id"])
    assert (task.payload, wait_of(task)) == ({"n": 2}, pytest.approx(600, abs=0.01))
    assert "further adds" in project.invoke("show", task.id).stdout


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unique_key": None}, "debounce needs a unique_key"),
        ({"debounce": None, "debounce_max": 5}, "debounce_max needs debounce"),
        ({"unique_for": 5}, "give debounce or unique_for"),
        ({"delay": 0}, "give debounce or delay"),
        ({"run_at": "2030-01-01T00:00Z"}, "give debounce or run_at"),
        ({"debounce": "soon"}, "debounce: "),
        ({"debounce_max": -1}, "debounce_max: "),
    ],
)
def test_bad_options_are_refused(queue, options, message):
    with pytest.raises(InvalidInput, match=message):
        queue.add("index", **{"unique_key": "k", "debounce": 5} | options)

    assert queue.count() == 0


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--debounce 5s", "--debounce needs --unique KEY"),
        ("--unique k --debounce-max 5s", "--debounce-max needs --debounce"),
        ("--unique k --debounce 5s --delay 1s", "give --debounce or --delay"),
        ("--unique k --debounce 5s --file -", "only the last row"),
    ],
)
def test_bad_flags_are_refused(project, flags, message):
    assert message in project.invoke("add", "echo", *flags.split(), exit_code=2).stderr
