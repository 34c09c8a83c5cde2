"""Which tasks share a chunk, and what becomes of each."""

from dataclasses import dataclass

import pytest
from sqlalchemy import text

from queued import (
    CheckpointError,
    ConfigError,
    Fail,
    InvalidInput,
    Snooze,
    Task,
    current_task,
    service,
    testing,
)

pytestmark = [pytest.mark.every_database, pytest.mark.usefixtures("no_services_yet")]


@dataclass
class Update:
    n: int


def declare(behave=lambda numbers: None, **options):
    """Declare the service "push", and return the list of its calls."""
    calls = []

    @service("push", **{"chunk": 4, **options})
    def push(updates: list[Update]):
        calls.append([each.n for each in updates])
        return behave(calls[-1])

    return calls


def add(project, numbers, category="default", **options):
    tasks = [{"model": "push", "payload": {"n": n}, **options} for n in numbers]
    return project.queue.add_many(
        {**each, "run_category": category.format(each["payload"]["n"])} for each in tasks
    )


def test_a_chunk_takes_neighbours_in_order_and_passes_no_other_model(project, drain):
    calls = declare(lambda numbers: [n * 2 for n in numbers], chunk_wait="1h")
    service("other")(lambda: calls.append("other"))
    ids = add(project, range(6))
    project.queue.add("other")
    ids += add(project, [6, 7])
    drain()
    assert calls == [[0, 1, 2, 3], [4, 5], "other", [6, 7]]
    assert [project.queue.get(each).result for each in ids] == list(range(0, 16, 2))


def test_a_chunk_takes_tasks_from_many_categories(project, drain):
    calls = declare()
    add(project, range(10), "sku:{}")
    assert {task.status for task in drain()} == {"Complete"}
    assert list(map(len, calls)) == [4, 4, 2]


@pytest.mark.parametrize(
    ("category", "expected"),
    [("stock", [[0, 1, 2, 3], [1]]), ("stock:1", [[0, 1, 2, 3], [1], [2, 3]])],
)
def test_an_exception_in_the_list_is_that_tasks_outcome(project, drain, category, expected):
    calls = declare(lambda ns: [KeyError() if n == 1 and len(calls) == 1 else n for n in ns])
    ids = add(project, range(4), category)
    drain()
    assert calls == expected
    assert [project.queue.get(each).number_of_trials for each in ids] == [1, 2, 1, 1]


@pytest.mark.parametrize("category", ["stock", "stock:1", "sku:{}"])
@pytest.mark.parametrize(("error", "trials"), [(ValueError, 10), (ValueError, 3), (Fail, 10)])
def test_one_bad_task_takes_no_other_with_it(project, drain, category, error, trials):
    def behave(numbers):
        if 13 in numbers:
            raise error

    calls = declare(behave, chunk=16, max_executions=trials)
    ids = add(project, range(32), category)
    assert [task.id for task in drain() if task.status != "Complete"] == [ids[13]]
    assert len(calls) <= 2 + 20
    if category == "stock:1":
        assert [n for each in calls if 13 not in each for n in each] == [*range(13), *range(14, 32)]


def test_with_one_trial_the_tasks_of_a_chunk_share_their_fate(project, drain):
    calls = declare(lambda numbers: numbers[:1], max_executions=1)
    add(project, range(3))
    tasks = drain()
    assert (len(calls), {task.error_type for task in tasks}) == (1, {"WrongResults"})
    assert "was given 3 tasks, and returned 1 result" in tasks[0].error


def test_a_snooze_of_the_whole_chunk_halves_nothing(project, drain):
    def behave(numbers):
        if len(calls) < 3:
            raise Snooze("1m")

    calls = declare(behave)
    add(project, range(4), "sku:{}")
    assert {task.number_of_trials for task in drain()} == {1}
    assert list(map(len, calls)) == [4, 4, 4]


def test_a_payload_that_does_not_fit_fails_alone_before_the_call(project, drain):
    calls = declare()
    ids = add(project, ["x", 1, "y", 2])
    project.sql("UPDATE queue SET payload = '{' WHERE id = :id", id=ids[2])
    assert [task.error_type for task in drain()] == ["InvalidPayload", None] * 2
    assert calls == [[1, 2]]


@pytest.mark.also_on_mysql
@pytest.mark.parametrize("category", ["ledger", "ledger:1"])
def test_a_transactional_chunk_commits_all_or_nothing(project, drain, category):
    project.sql("CREATE TABLE ledger (n INTEGER, seen INTEGER)")

    def behave(numbers):
        rows = [{"n": n, "seen": len(calls) * 10 + i} for i, n in enumerate(numbers)]
        current_task().connection.execute(text("INSERT INTO ledger VALUES (:n, :seen)"), rows)
        return [KeyError() if n == 2 and len(calls) == 1 else None for n in numbers]

    calls = declare(behave, transactional=True)
    ids = add(project, range(5), category)
    drain()
    written = [n for (n,) in project.sql("SELECT n FROM ledger ORDER BY seen")]
    assert written == ([0, 1, 2, 3, 4] if ":" in category else [0, 1, 3, 4, 2])
    assert [project.queue.get(each).number_of_trials for each in ids] == [1, 1, 2, 1, 1]


def test_a_chunk_is_one_start_of_one_allowance(project, drain):
    project.configure(limits={"api": {"rate": "100/h", "per": "family"}})
    calls = declare(limit="api")
    add(project, range(3), "a:{}")
    add(project, range(3, 6), "b:{}")
    drain()
    of_a, of_b = [[each for each in calls if set(each) <= own] for own in ({0, 1, 2}, {3, 4, 5})]
    assert len(of_a) + len(of_b) == len(calls) < 4
    assert [each.recent_starts for each in project.queue.limits()] == [None, len(of_a), len(of_b)]


def test_a_chunks_payloads_total_at_most_8_mib(project, drain):
    calls = declare()
    project.queue.add_many(
        {"model": "push", "payload": {"n": 1, "x": "x" * 3_000_000}} for _ in "abc"
    )
    drain()
    assert list(map(len, calls)) == [2, 1]


def test_a_workflow_can_call_tasks_that_run_in_chunks(project, drain):
    calls = declare(lambda numbers: numbers)
    tasks = [{"model": "push", "payload": {"n": n}} for n in range(5)]
    project.queue.add(service("flow")(lambda: current_task().call_many("all", tasks)))
    assert (drain()[0].result, calls) == ([0, 1, 2, 3, 4], [[0, 1, 2, 3], [4]])


def test_run_takes_a_list_and_gives_each_result_or_exception():
    @service("push", chunk=10)
    def push(tasks: list[Task]):
        assert current_task() is tasks[0]
        return [task.payload["n"] or Fail("zero") for task in tasks]

    one, zero, two = testing.run(push, [{"n": 1}, {"n": 0}, {"n": 2}]).result
    assert (one, type(zero)) == (1, Fail)
    assert two == 2


@pytest.mark.parametrize("misuse", [lambda t: t.add_child("a"), lambda t: t.checkpoint("a", int)])
def test_children_and_records_are_refused_in_a_chunk(misuse):
    push = service("push", chunk=10)(lambda payloads: misuse(current_task()))
    with pytest.raises(CheckpointError, match="cannot be used in a chunk"):
        testing.run(push, [{}, {}])


@pytest.mark.any_database
def test_a_single_item_is_checked_when_it_is_added(project, drain):
    @service("push", chunk=10)
    def push(updates: list[Update]): ...

    @service("wrong", chunk=10)
    def wrong(update: Update): ...

    project.queue.add(push, Update(1))
    with pytest.raises(InvalidInput, match="does not fit Update"):
        project.queue.add(push, {"n": "x"})
    with pytest.raises(ConfigError, match="is given a list; annotate it"):
        drain()
