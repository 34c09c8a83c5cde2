"""A tree holds when its processor is killed, and when several processors share it."""

import random

import pytest

from tests.features.trees.forest import hooked, plain
from tests.support.waiting import wait_until


def test_a_kill_in_each_step_doubles_no_child_and_loses_no_hook(own_forest):
    forest, stuck = own_forest, "gate never"
    children = plain("a"), plain("b", run=stuck)
    forest.plant(hooked("root", *children, run=stuck, completed=stuck, cleanup=stuck))

    for step in "root", "b", "root completed", "root cleanup":
        processor = forest.project.start()
        forest.wait_for_step(step)
        processor.kill()
    forest.project.drain()

    assert forest.statuses() == dict.fromkeys(["root", "a", "b"], "Complete")
    assert forest.steps() == [
        *("root", "root", "a", "b", "b"),
        *("root completed", "root completed", "root cleanup", "root cleanup"),
    ]
    assert forest.history("root") == [
        (1, "run", "Interrupted"),
        (2, "child_tasks_completed", "Interrupted"),
        (3, "cleanup", "Interrupted"),
    ]


@pytest.mark.servers_only
def test_a_tree_stays_on_its_processor_while_another_is_idle(own_forest):
    forest = own_forest
    for name in "one", "two":
        forest.project.start("--name", name)

    branches = (hooked(f"b{n}", plain(f"b{n}.1"), plain(f"b{n}.2")) for n in range(15))
    tasks = forest.grow(hooked("root", *branches))

    assert len(tasks) == 46
    assert len({task.processor_id for task in tasks.values()}) == 1


def random_tree(chance, name, depth):
    """Without breaks, so that its end does not depend on the order in which it runs."""
    width = chance.randint(2, 3) if depth else 0
    children = [random_tree(chance, f"{name}.{n}", depth - 1) for n in range(width)]
    return chance.choice([hooked, hooked, plain])(
        name,
        *children,
        run=["fail"] * 9 if not depth and chance.random() < 0.2 else chance.choice([(), "raise"]),
        run_category=chance.choice([None, None, "red", "green", "blue"]),
        max_executions=0,
    )


def members(tree):
    yield tree
    for child in tree["payload"]["children"]:
        yield from members(child)


def test_random_trees_end_as_planned_when_their_processors_are_killed(own_forest):
    forest, chance = own_forest, random.Random(3)
    trees = [random_tree(chance, f"t{number}", depth=3) for number in range(6)]
    planned = {task["payload"]["name"]: task for tree in trees for task in members(tree)}
    processors = {name: forest.project.start("--name", name) for name in ("one", "two")}

    forest.plant(*trees)
    for name, starts in ("one", len(planned) // 3), ("two", len(planned)):
        wait_until(lambda starts=starts: len(forest.project.journal()) >= starts, interval=0.002)
        processors[name].kill()
        forest.project.spawn("processor", "--name", name)
    tasks = forest.settle()

    assert tasks.keys() == planned.keys()
    failed = {name for name, task in planned.items() if "fail" in task["payload"]["run"]}
    assert {name for name, task in tasks.items() if task.status != "Complete"} == failed
    marked = {name for name, task in tasks.items() if task.child_failed}
    assert marked == {name.rpartition(".")[0] for name in failed}
    steps = forest.steps()
    for name in (name for name, task in planned.items() if task["model"] == "hooked"):
        assert f"{name} cleanup" in steps
        if name not in failed:
            after_hook = steps[steps.index(f"{name} completed") :]
            assert not [s for s in after_hook if s.startswith(f"{name}.") and "cleanup" not in s]
