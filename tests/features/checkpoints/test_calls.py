"""Workflows that call tasks, and undo them."""

import asyncio
from dataclasses import dataclass
from decimal import Decimal

import pytest

from queued import Fail, InvalidInput, TaskFailed, current_task, service, testing
from tests.support.dashboard import Visitor, open_app

pytestmark = [pytest.mark.every_database, pytest.mark.usefixtures("no_services_yet")]


@dataclass
class Quote:
    price: Decimal


class Shop:
    """Has a service `step` that notes its name, and fails while that name is in `broken`."""

    def __init__(self, project):
        self.project, self.done, self.broken = project, [], set()

        @service("step", max_executions=2)
        def step(payload):
            self.done.append(payload["name"])
            if payload["name"] in self.broken:
                raise Fail(f"{payload['name']} is broken")
            return payload["name"].upper()

    def add(self, function, **options):
        return self.project.queue.add(service(function.__name__)(function), **options)

    def drain(self, **options):
        with self.project._forgetting_imports():
            return testing.drain(self.project.queue, raise_errors=False, **options)

    def get(self, task_id):
        return self.project.queue.get(task_id)


@pytest.fixture
def shop(project):
    return Shop(project)


def call(name, **options):
    return current_task().call(name, "step", {"name": name}, **options)


def undo(name, **options):
    current_task().undo(name, "step", {"name": name}, **options)


def steps(names, **options):
    return [{"model": "step", "payload": {"name": name}, **options} for name in names]


@pytest.mark.also_on_mysql
@pytest.mark.parametrize("on_error", ["continue", "wait", "hold"])
def test_calls_and_undos_run_at_the_workflows_place(project, shop, on_error):
    project.configure(categories={"c": {"on_error": on_error}})
    shop.broken = {"b", "d", "undo 2"}

    def flow():
        undo("undo 1")
        call("a")
        undo("undo 2")
        with pytest.raises(TaskFailed, match="b is broken"):
            call("b")
        undo("undo 3")
        call("c")
        call("d")

    task_id = shop.add(flow, run_category="c")
    project.queue.add("step", {"name": "later"}, run_category="c")
    shop.drain()

    later = [] if on_error == "hold" else ["later"]
    assert shop.done == [*"abcd", "undo 3", "undo 2", "undo 1", *later]
    task = shop.get(task_id)
    assert (task.error_type, task.number_of_trials, task.child_failed) == ("TaskFailed", 1, False)
    assert [group.undos for group in project.queue.errors()] == [1, 0]


def test_results_have_their_classes_and_no_undo_follows_a_success(shop):
    @service("quote")
    def quote(payload: dict) -> Quote:
        return {"price": payload["price"]}

    service("price")(lambda: Decimal("1.10"))

    async def flow():
        aio = current_task().aio
        await aio.undo("undo", "step", {"name": "undo"})
        one, other = await asyncio.gather(
            aio.call("quote", quote, {"price": "2"}), aio.call("price", "price", run_category="p")
        )
        return [one.price * 2, other * 3, await aio.call_many("none", [])]

    task_id = shop.add(flow)
    shop.drain()
    assert (shop.get(task_id).result, shop.done) == (["4", "3.30", []], [])


def test_call_many_resumes_once_with_the_results_in_order(shop):
    runs, shop.broken = [], {"b"}

    def flow():
        runs.append(None)
        tasks = [*steps("ab", run_category="x"), *steps("c"), *steps("d", delay="1h")]
        outcomes = current_task().call_many("all", tasks, return_errors=True)
        return [each.task.error_type if isinstance(each, TaskFailed) else each for each in outcomes]

    task_id = shop.add(flow)
    shop.drain()
    assert (shop.get(task_id).result, len(runs)) == (["A", "Fail", "C", "D"], 2)


def test_a_retry_replays_the_uncaught_child_but_not_the_caught_one(project, shop):
    shop.broken = {"card", "label"}

    def flow():
        try:
            call("card")
        except TaskFailed:
            call("invoice")
        return current_task().call_many("rest", steps(["mail", "label"]))

    task_id = shop.add(flow)
    shop.drain()
    shop.broken.clear()
    changes = project.queue.retry(status="Error")
    shop.drain()

    assert shop.done == ["card", "invoice", "mail", "label", "label"]
    assert (shop.get(task_id).result, changes.left_behind) == (["MAIL", "LABEL"], [task_id + 1])


@pytest.mark.parametrize("ending", ["cancel", "deadline"])
def test_a_cancel_or_a_deadline_ends_the_children_and_then_undoes(project, shop, ending):
    @service("inner")
    def inner():
        undo("inner undo", run_category="elsewhere")
        call("never", delay="1d")

    def flow():
        undo("outer undo")
        current_task().call("inner", inner)

    task_id = shop.add(flow)
    shop.drain(skip_delays=False)
    assert project.queue.details(task_id).waiting_for.reason == "call"
    if ending == "cancel":
        project.queue.cancel([task_id])
    else:
        project.sql("UPDATE queue SET deadline = created WHERE id = :id", id=task_id)
    shop.drain(skip_delays=False)

    assert shop.done == ["inner undo", "outer undo"]
    assert [shop.get(task_id + n).status for n in (1, 2)] == ["Cancelled"] * 2


def test_a_retry_is_refused_while_undoing_and_then_starts_from_the_top(project, shop):
    shop.broken = {"b"}

    def flow():
        undo("undo", delay="1h")
        current_task().checkpoint("note", shop.done.append, "note")
        return call("a"), call("b")

    task_id = shop.add(flow)
    shop.drain(skip_delays=False)
    with pytest.raises(InvalidInput, match="until its undo tasks have ended"):
        project.queue.retry([task_id])
    assert project.queue.retry(model="flow").undoing == [task_id]
    shop.drain()
    shop.broken.clear()
    project.queue.retry(status="Error")
    shop.drain()

    assert shop.done == ["note", "a", "b", "undo", "note", "a", "b"]
    assert shop.get(task_id).result == ["A", "B"]
    children = [child.payload["name"] for child in project.queue.list(parent=task_id)]
    assert children == ["a", "b", "undo", "a", "b"]


def test_cancelling_a_failed_workflow_spares_its_undos(project, shop):
    def flow():
        undo("first")
        undo("second", delay="1h")
        raise Fail

    task_id = shop.add(flow)
    shop.drain(skip_delays=False)
    project.queue.cancel([task_id])
    shop.drain()
    assert shop.done == ["second", "first"]


def test_both_steps_of_a_tree_record_undos(shop):
    class Tree:
        def run(self, task):
            undo("of run")
            task.add_child("step", {"name": "child"})

        def child_tasks_completed(self, task):
            undo("of the hook")
            call("called")
            raise Fail

    shop.add(Tree)
    shop.drain()
    assert shop.done == ["child", "called", "of the hook", "of run"]


def test_an_undo_that_calls_passes_the_hold_of_its_tree(project, shop):
    project.configure(categories={"c": {"on_error": "hold"}})
    service("release")(lambda: call("released"))

    @service("inner")
    def inner():
        current_task().undo("release", "release")
        raise Fail

    def root():
        current_task().add_child(inner)

    shop.add(root, run_category="c", break_on_child_fail=True)
    project.queue.add("step", {"name": "later"}, run_category="c")
    shop.drain()
    assert shop.done == ["released"]


@pytest.mark.any_database
def test_the_timeline_links_each_call_and_undo_to_its_child(project, shop):
    shop.broken = {"label", "release"}

    def flow():
        undo("release")
        current_task().checkpoint("price", int)
        call("label")

    task_id = shop.add(flow)
    shop.drain()

    shown = project.invoke("show", task_id).stdout
    assert f"task {task_id + 1} (step): Error" in shown
    records = project.report("show", task_id)["checkpoints"]
    assert [(each["kind"], each["child_id"]) for each in records] == [
        ("undo", task_id + 2),
        ("checkpoint", None),
        ("call", task_id + 1),
    ]
    assert "step (undo)" in project.invoke("errors").stdout
    visitor = Visitor(open_app(project.queue))
    visitor.open(f"/tasks/{task_id}")
    visitor.click(f"task {task_id + 2} (step): Error")
    assert "release is broken" in visitor.texts("#ending")[0]


def test_run_takes_the_results_of_calls_and_reports_them():
    def flow():
        undo("release")
        failed = current_task().call_many("quotes", steps("ab"), return_errors=True)[1]
        return call("label") * 2, failed.task.error_type

    run = testing.run(flow, calls={"quotes": [1, KeyError("b")], "label": Decimal("1.5")})
    assert run.result == ["3.0", "KeyError"]
    assert run.calls == {"quotes": steps("ab"), "label": steps(["label"])[0]}
    assert run.undos == {"release": steps(["release"])[0]}
