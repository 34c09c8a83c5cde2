"""`queued.testing.run`, and through it what a `Task` accepts and refuses."""

import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime

import pytest
import sqlalchemy

from queued import Fail, InvalidInput, QueuedError, Snooze, current_task, service
from queued.testing import run


class Steps:
    """Does the same in each step."""

    def __init__(self, action):
        self.run = self.child_tasks_completed = self.cleanup = action


class Greeter:
    def __init__(self, greeting="hello"):
        self.greeting = greeting

    def execute(self, payload):
        return f"{self.greeting} {payload['name']}"


def test_it_runs_a_class_an_instance_and_a_function_sync_or_async():
    async def greet(payload, greeting):
        return f"{greeting} {payload['name']}"

    payload, args = {"name": "shop"}, {"greeting": "hi"}

    assert run(Greeter, payload).result == "hello shop"
    assert run(Greeter, payload, args=args).result == "hi shop"
    assert run(Greeter("hey"), payload).result == "hey shop"
    assert run(greet, payload, args=args).result == "hi shop"


def test_the_payload_and_the_result_go_through_json():
    done = run(lambda payload: (payload, date(2026, 2, 1)), {"ids": (1, 2), 3: date(2026, 1, 31)})

    assert done.result == [{"ids": [1, 2], "3": "2026-01-31"}, "2026-02-01"]


def test_a_typed_payload_is_validated():
    @dataclass
    class Order:
        number: int

    def label(order: Order):
        return order.number

    assert run(label, Order(7)).result == 7
    with pytest.raises(Fail, match="number"):
        run(label, {"number": "seven"})


@pytest.mark.parametrize("step", ["run", "child_tasks_completed", "cleanup"])
@pytest.mark.parametrize("error", [ValueError("out of paper"), Fail("no"), Snooze(5)])
def test_what_the_service_raises_is_raised(step, error):
    def action(task):
        raise error

    with pytest.raises(type(error)) as raised:
        run(Steps(action), step=step)
    assert raised.value is error


def test_false_from_run_is_a_failure():
    with pytest.raises(Exception, match="run returned False"):
        run(Steps(lambda task: False))


def test_it_reports_what_the_service_did_with_its_task():
    noon = datetime(2030, 1, 1, 12, tzinfo=UTC)

    def action(task):
        task.add_child("bare")
        task.add_child("full", {"n": 1}, priority=2, timeout="1m", run_at=noon, meta_data={"a": 1})
        task.update_meta("own", (1, 2))
        task.update_meta("shared", True, root=True)
        task.progress(1)
        task.progress(2, 4)
        task.publish("order.shipped", {"order": 7})
        task.log.info("done")

    done = run(Steps(action), meta_data={"given": 1})

    options = {"priority": 2, "timeout": 60, "run_at": noon, "meta_data": {"a": 1}}
    assert done.children == [
        {"model": "bare", "payload": {}},
        {"model": "full", "payload": {"n": 1}, **options},
    ]
    assert done.meta_data == {"given": 1, "own": [1, 2], "shared": True}
    assert done.progress == [(1, None), (2, 4)]
    assert done.messages == [("order.shipped", {"order": 7})]


def test_columns_describe_the_task_and_a_declared_service_knows_its_id():
    @service("shop.describe")
    def describe():
        task = current_task()
        return [task.model, task.id, task.number_of_trials, task.status, task.deadline.year]

    done = run(describe, id=40, number_of_trials=3, deadline=datetime(2030, 1, 1, tzinfo=UTC))

    assert done.result == ["shop.describe", 40, 3, "Processing", 2030]


def test_a_hook_sees_the_children_and_the_status_that_it_is_given():
    def action(task):
        failed = [child.error for child in task.children("Error")]
        return [task.step, task.status, task.child_failed, task.child_counts["Complete"], failed]

    children = [{"result": 1}, {"status": "error", "error": "bad file"}, {}]

    hook = run(Steps(action), step="child_tasks_completed", children=children)
    cleanup = run(Steps(action), step="cleanup", status="Cancelled")

    assert hook.result == ["child_tasks_completed", "Processing", True, 2, ["bad file"]]
    assert cleanup.result == ["cleanup", "Cancelled", False, 0, []]


def test_a_transactional_service_gets_the_connection_that_it_is_given():
    def add():
        return current_task().connection.scalar(sqlalchemy.text("SELECT 1 + 1"))

    with sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool).connect() as given:
        assert run(add, connection=given).result == 2
    with pytest.raises(QueuedError, match="transactional=True"):
        run(add)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("shop.label", {}, "not its id"),
        (Greeter, {"step": "finish"}, "step must be"),
        (Greeter, {"step": "cleanup"}, "has no method cleanup"),
        (Greeter, {"metadata": {}}, 'did you mean "meta_data"'),
        (Greeter, {"payload": [1]}, "must be a JSON object"),
        (Greeter, {"children": [{"status": "Done"}]}, "is not a status"),
        (Greeter, {"deadline": "soon"}, "is not a date"),
        (Steps(print), {"step": "cleanup", "status": "Pending"}, "runs for a final task"),
    ],
)
def test_a_wrong_call_names_its_cause(target, options, message):
    with pytest.raises(InvalidInput, match=message):
        run(target, **options)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda task: task.add_child(7), "model must be text"),
        (lambda task: task.add_child(Greeter), "not decorated with @service"),
        (lambda task: task.add_child("a", {"n": float("nan")}), "NaN"),
        (lambda task: task.add_child("a", delay=1, run_at="2030-01-01T00:00Z"), "not both"),
        (lambda task: task.update_meta(1, "one"), "must be text"),
        (lambda task: task.update_meta("key", object()), "cannot be stored as JSON"),
        (lambda task: [task.update_meta(key, "x" * 5 * 2**20) for key in "ab"], "8 MiB"),
        (lambda task: task.progress("half"), "finite numbers"),
        (lambda task: task.progress(1, float("inf")), "finite numbers"),
        (lambda task: list(task.children("")), "is not a status"),
    ],
)
def test_a_task_refuses_bad_input_in_the_service_that_gave_it(action, message):
    with pytest.raises(InvalidInput, match=message):
        run(Steps(action))


def test_outside_a_task_current_task_points_to_run():
    run(lambda: None)

    with pytest.raises(QueuedError, match=r"queued\.testing\.run"):
        current_task()


def test_it_loads_no_database_code():
    script = "import sys, queued; queued.testing.run(lambda: 1); print('sqlalchemy' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
