"""Adding children, the order in which a tree runs, and the hook that follows them."""

from random import Random

import pytest

from tests.features.trees.forest import hooked, plain


@pytest.mark.every_database
def test_a_tree_runs_depth_first_and_before_the_next_one(forest):
    first = hooked("first", hooked("a", plain("a1"), plain("a2", plain("a21"))), plain("b"))

    tasks = forest.grow(first, plain("second", plain("c")))

    assert forest.steps() == [
        *("first", "a", "a1", "a2", "a21", "a completed", "a cleanup", "b"),
        *("first completed", "first cleanup", "second", "c"),
    ]
    assert {(t.status, t.number_of_trials, t.executed, t.child_failed) for t in tasks.values()} == {
        ("Complete", 1, True, False)
    }
    assert tasks["a1"].parent_id == tasks["a"].id
    assert tasks["first"].finished >= tasks["b"].finished


def test_children_inherit_category_and_priority_unless_given_their_own(forest):
    children = plain("heir"), plain("urgent", priority=9), plain("zero", priority=0)

    tasks = forest.grow(plain("root", *children, plain("away", run_category="away"), priority=5))

    assert {name: (task.run_category, task.priority) for name, task in tasks.items()} == {
        "root": (forest.category, 5),
        "heir": (forest.category, 5),
        "urgent": (forest.category, 9),
        "zero": (forest.category, 0),
        "away": ("away", 5),
    }
    assert [step for step in forest.steps() if step != "away"] == ["root", "urgent", "heir", "zero"]


@pytest.mark.every_database
def test_a_child_keeps_the_options_that_it_was_given(forest):
    options = {"max_executions": 10, "timeout": 90, "break_on_child_fail": True}

    child = forest.grow(plain("root", plain("child", **options), plain("bare")))["child"]

    assert {name: getattr(child, name) for name in options} == options
    assert (forest["bare"].max_executions, forest["bare"].break_on_child_fail) == (None, False)


def test_a_child_in_another_category_joins_the_back_of_it(forest):
    forest.queue.pause("there")
    root = plain("root", plain("child", run_category="there"))
    # In one commit, or the root could add its child before "earlier" is there.
    forest.plant(root, plain("earlier", run_category="there"))
    forest.wait_for("child", "Pending")

    forest.queue.resume("there")
    forest.settle()

    assert forest.steps() == ["root", "earlier", "child"]


def test_a_child_does_not_start_before_it_was_created(forest):
    # One turn stores them and starts the first. So many, that SQLite's milliseconds move on.
    tasks = forest.grow(plain("root", *(plain(f"child {n}") for n in range(100))))

    for task in tasks.values():
        assert task.created <= task.first_processed == task.last_processed <= task.finished


def test_start_times_keep_the_order_of_tasks_with_and_without_a_cleanup(project):
    project.add_services("""
        from queued import service

        service("quick")(lambda: None)

        @service("tidy")
        class Tidy:
            def run(self, task): ...
            def cleanup(self, task): ...
    """)
    # Each kind has its own claim statement, and either may come first in a turn.
    random = Random(1)
    project.queue.add_many(
        {"model": random.choice(["quick", "tidy"]), "run_category": f"line:{n % 8}"}
        for n in range(400)
    )

    project.drain()

    in_line = "SELECT id FROM queue WHERE status = 'Complete' ORDER BY run_category, {} id"
    by_start = project.sql(in_line.format("first_processed,"))
    assert len(by_start) == 400
    assert by_start == project.sql(in_line.format(""))


def test_a_waiting_parent_is_processing_and_blocks_nothing(forest):
    root = forest.plant(hooked("root", plain("child", delay="1h")))
    forest.plant(plain("next"))

    forest.wait_for("next", "Complete")

    waiting = forest["root"]
    assert (waiting.status, waiting.executed, waiting.finished) == ("Processing", True, None)
    assert forest.steps() == ["root", "next"]
    forest.queue.cancel(root)


@pytest.mark.parametrize("ending", ["raise", "false", "exit", "snooze 0"])
def test_children_of_a_start_that_did_not_succeed_are_not_stored(forest, ending):
    tasks = forest.grow(plain("root", plain("child"), run=ending))

    assert forest.steps() == ["root", "root", "child"]
    assert (len(tasks), tasks["root"].status) == (2, "Complete")


def test_the_hook_runs_at_once_without_children_and_is_not_a_trial(forest):
    root = forest.grow(hooked("root", max_executions=1))["root"]

    assert forest.steps() == ["root", "root completed", "root cleanup"]
    assert (root.status, root.number_of_trials) == ("Complete", 1)


@pytest.mark.parametrize(
    ("ending", "error_type"),
    [("raise", "ValueError"), ("false", "ReturnedFalse"), ("exit", "WorkerDied")],
)
def test_a_hook_that_fails_is_retried_alone_and_each_retry_is_a_trial(forest, ending, error_type):
    root = forest.grow(hooked("root", plain("child"), completed=ending))["root"]

    assert forest.steps() == ["root", "child", "root completed", "root completed", "root cleanup"]
    assert (root.status, root.number_of_trials) == ("Complete", 2)
    assert forest.history("root") == [(1, "child_tasks_completed", error_type)]


def test_a_hook_that_keeps_failing_uses_up_the_trials(forest):
    root = forest.grow(hooked("root", plain("child"), completed=["raise"] * 20))["root"]

    assert (root.status, root.number_of_trials, root.executed) == ("Error", 10, True)
    assert forest.steps().count("root completed") == 10


def test_a_hook_that_snoozes_uses_no_trial(forest):
    root = forest.grow(hooked("root", completed=["snooze 0", "raise", "snooze 0"]))["root"]

    assert forest.steps().count("root completed") == 4
    assert (root.status, root.number_of_trials) == ("Complete", 2)


def test_the_result_is_the_hooks_if_it_returns_one(forest):
    tasks = forest.grow(
        hooked("kept", plain("a"), run="return found"),
        hooked("replaced", plain("b"), run="return found", completed="return summed"),
    )

    assert (tasks["kept"].result, tasks["replaced"].result) == ("found", "summed")


def test_children_added_by_the_hook_are_waited_for_and_do_not_repeat_it(forest):
    tasks = forest.grow(hooked("root", plain("early"), later=[plain("late", run="fail")]))

    assert forest.steps() == ["root", "early", "root completed", "late", "root cleanup"]
    assert (tasks["root"].status, tasks["root"].child_failed) == ("Complete", True)


@pytest.mark.every_database
def test_transactional_services_make_the_same_tree(forest):
    transactional = {"model": "transactional"}
    child = hooked("child", run=["set_root kept 1, raise"]) | transactional

    tasks = forest.grow(hooked("root", child, run="raise") | transactional)

    assert forest.steps() == [
        *("root", "root", "child", "child", "child completed", "child cleanup"),
        *("root completed", "root cleanup"),
    ]
    assert (tasks["root"].status, tasks["root"].meta_data) == ("Complete", {"kept": "1"})


def test_meta_data_is_the_ancestors_keys_overlaid_by_the_tasks_own(forest):
    leaf = plain("leaf", meta_data={"own": 3})
    middle = plain("middle", leaf, meta_data={"shop": "middle"}, run="set folder /b")

    tasks = forest.grow(plain("root", middle, meta_data={"shop": "root", "user": 7, "own": 1}))

    (seen,) = forest.journal("run", name="leaf")
    assert seen["meta"] == {"shop": "middle", "user": 7, "own": 3, "folder": "/b"}
    assert tasks["leaf"].meta_data == {"own": 3}


def test_an_update_of_meta_data_is_kept_when_the_trial_fails(forest):
    child = plain("child", run=["set mine 1, set_root ours 2, exit", "set more 3, fail"])

    tasks = forest.grow(plain("root", child))

    assert tasks["child"].meta_data == {"mine": "1", "more": "3"}
    assert tasks["root"].meta_data == {"ours": "2"}
    assert forest.journal("run", name="child")[1]["meta"] == {"mine": "1", "ours": "2"}


def test_each_child_in_turn_sees_what_the_one_before_wrote_to_the_root(forest):
    forest.grow(plain("root", *(plain(f"c{n}", run=f"set_root last {n}") for n in range(30))))

    seen = [entry["meta"].get("last") for entry in forest.journal("run")[1:]]
    assert seen == [None, *map(str, range(29))]


@pytest.mark.every_database
def test_siblings_side_by_side_lose_none_of_the_roots_keys(forest):
    children = [plain(f"c{n}", run=f"set_root k{n} v", run_category="wide:keys") for n in range(30)]

    forest.grow(hooked("root", *children))

    (seen,) = forest.journal("child_tasks_completed")
    assert seen["meta"] == {f"k{n}": "v" for n in range(30)}
