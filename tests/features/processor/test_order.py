"""One at a time and in order within a category; side by side across categories."""

import pytest

pytestmark = pytest.mark.every_database


@pytest.fixture(scope="module")
def project(module_project):
    module_project.configure(processor={"workers": 2}, defaults={"backoff": "10m"})
    module_project.start()
    return module_project


def test_the_highest_priority_runs_first_then_the_lowest_id(project, queue):
    a, b, c, d, e = queue.add_many(
        {"model": "echo", "run_category": "ranked", "priority": n} for n in (0, -1, 5, 0, 5)
    )
    project.wait_for(b, "Complete")

    assert project.starts(category="ranked") == [c, e, a, d, b]


def test_quick_tasks_keep_their_order_and_never_overlap(project, queue):
    categories = [f"bulk:{n}" for n in range(8)]
    ids = queue.add_many({"model": "echo", "run_category": c} for c in categories * 100)
    for last in ids[-8:]:
        project.wait_for(last, "Complete")

    for n, category in enumerate(categories):
        seen = [(entry["id"], entry["event"]) for entry in project.journal(category=category)]
        assert seen == [(task_id, event) for task_id in ids[n::8] for event in ("start", "end")]
    assert project.sql(
        "SELECT DISTINCT status, number_of_trials FROM queue WHERE run_category LIKE 'bulk:%'"
    ) == [("Complete", 1)]


def test_each_of_many_one_task_categories_runs_once(project, queue):
    ids = queue.add_many({"model": "echo", "run_category": f"order:{n}"} for n in range(300))
    for task_id in ids:
        project.wait_for(task_id, "Complete", number_of_trials=1)

    assert sorted(task_id for task_id in project.starts() if task_id in ids) == list(ids)


def test_a_running_task_holds_back_its_own_category_only(project, queue):
    running = queue.add("block", {"gate": "busy"}, run_category="busy")
    project.wait_for_start(running)
    behind = queue.add("echo", run_category="busy")
    urgent = queue.add("echo", run_category="busy", priority=9)

    project.wait_for(queue.add("echo", run_category="free"), "Complete")
    assert project.starts(category="busy") == [running]

    project.open_gate("busy")
    project.wait_for(behind, "Complete")
    assert project.starts(category="busy") == [running, urgent, behind]


def test_tasks_that_wait_for_a_retry_or_a_delay_are_overtaken(project, queue):
    failing = queue.add("fail", run_category="overtaken")
    delayed = queue.add("echo", run_category="overtaken", delay=600, priority=9)
    last = queue.add("echo", run_category="overtaken")
    project.wait_for(last, "Complete")

    assert project.starts(category="overtaken") == [failing, last]
    assert [queue.get(n).status for n in (failing, delayed)] == ["Error", "Pending"]


@pytest.mark.servers_only
def test_a_lower_id_that_commits_late_still_runs(project, queue):
    with project.engine.begin() as connection:
        late = queue.add("echo", run_category="late", connection=connection)
        early = queue.add("echo", run_category="late")
        project.wait_for(early, "Complete")
    project.wait_for(late, "Complete")

    assert late < early
    assert project.starts(category="late") == [early, late]
