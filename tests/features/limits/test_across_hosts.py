"""Allowances that two processors share. Each test keeps to its own limit and categories."""

from itertools import accumulate

import pytest

from tests.features.limits.conftest import SERVICES
from tests.support.dashboard import Visitor, open_app
from tests.support.waiting import wait_until

LIMITS = {
    "all": {"running": 3},
    "mixed": {"running": 3},
    "family": {"running": 2, "per": "family"},
    "wide": {"running": 2, "per": "category"},
    "hourly": {"rate": "2/h", "per": "category"},
    "brief": {"rate": "4/250ms", "per": "family"},
    "each": {"rate": "100/s", "per": "category"},
    "one": {"running": 5},
}
CATEGORIES = {f"{name}*": {"limit": name} for name in LIMITS}
CATEGORIES["wide*"]["concurrency"] = 5
ANSWER_429 = """echo '{"snooze": "10m", "limit": true}' > "$QUEUED_OUTPUT" """


@pytest.fixture(scope="module")
def project(module_project):
    module_project.add_services(SERVICES)
    module_project.configure(
        processor={"workers": 3, "shared_workers": 1},
        limits=LIMITS,
        categories=CATEGORIES,
        services={"command_refused": {"command": ["sh", "-c", ANSWER_429]}},
    )
    for processor in [module_project.spawn("processor", "--name", name) for name in "ab"]:
        processor.wait_for_log("processor started")
    return module_project


def let_others_run(queue):
    """Return once the processors have had every chance to start what was added before."""
    for _ in range(2):
        queue.wait(queue.add("echo", run_category="bystander"), timeout=30)


def entries(project, prefix):
    return [entry for entry in project.journal() if entry["category"].startswith(prefix)]


def most_at_once(project, prefix):
    steps = (1 if entry["event"] == "start" else -1 for entry in entries(project, prefix))
    return max(accumulate(steps, initial=0))


@pytest.mark.parametrize(
    ("gate", "models", "categories", "allowances", "whose"),
    [
        ("all", ["block"], [f"all{n}" for n in range(8)], {"all": 3}, "(3 at once) is full"),
        (
            "mixed",
            ["block", "shared_block"],
            [f"mixed:{n}" for n in range(8)],
            {"mixed": 3},
            "(3 at once) is full",
        ),
        (
            "family",
            ["shared_block"],
            [f"family{x}:{n}" for x in "AB" for n in range(4)],
            {"familyA": 2, "familyB": 2},
            '(2 at once) for the family "familyB:*" is full',
        ),
        (
            "wide",
            ["block"],
            ["wideA", "wideB"] * 2,
            {"wideA": 2, "wideB": 2},
            '(2 at once) for the category "wideB" is full',
        ),
    ],
    ids=["one", "both kinds of worker", "per family", "per category"],
)
@pytest.mark.every_database
def test_running_is_filled_and_never_exceeded(
    project, queue, gate, models, categories, allowances, whose
):
    ids = queue.add_many(
        {"model": models[n % len(models)], "payload": {"gate": gate}, "run_category": category}
        for n, category in enumerate(categories * 3)
    )

    wait_until(lambda: len(entries(project, gate)) >= sum(allowances.values()))
    let_others_run(queue)
    reasons = [queue.details(task_id).waiting_for for task_id in ids]
    project.open_gate(gate)

    waits = [each.message for each in reasons if each and each.reason == "running_limit"]
    assert f'the limit "{gate}" {whose}, and opens when a running task ends' in waits
    wait_until(lambda: queue.count(category=f"{gate}*", status="Complete") == len(ids))
    assert {prefix: most_at_once(project, prefix) for prefix in allowances} == allowances


@pytest.mark.every_database
def test_each_category_has_its_own_rate_and_is_told_when_it_opens(project, queue):
    first = queue.add_many([{"model": "echo", "run_category": "hourly:<7>"}] * 3)
    started = project.wait_for(first[1], "Complete").last_processed
    second = queue.add_many([{"model": "echo", "run_category": "hourly:8"}] * 3)
    project.wait_for(second[1], "Complete")
    let_others_run(queue)

    assert [queue.get(ids[2]).number_of_trials for ids in (first, second)] == [0, 0]
    wait = queue.details(first[2]).waiting_for
    assert 3500 < (wait.until - started).total_seconds() < 3700
    words = 'the rate limit "hourly" (2/h) for the category "hourly:<7>" allows the next start at'
    assert project.report("show", first[2])["waiting_for"]["message"].startswith(words)
    assert words in " ".join(project.invoke("show", first[2]).stdout.split())
    assert words in Visitor(open_app(queue)).open(f"/tasks/{first[2]}").text()


@pytest.mark.every_database
def test_a_family_shares_a_rate_and_its_idle_allowance_is_deleted(project, queue):
    ids = queue.add_many({"model": "echo", "run_category": f"brief:{n % 5}"} for n in range(14))

    claims = sorted(project.wait_for(task_id, "Complete").last_processed for task_id in ids)

    gaps = (fifth - first for first, fifth in zip(claims, claims[4:], strict=False))
    assert min(gaps).total_seconds() >= 0.2
    wait_until(lambda: not project.sql("SELECT name FROM queue_limits WHERE name LIKE 'brief%'"))


@pytest.mark.parametrize("model", ["refused", "shared_refused", "command_refused"])
@pytest.mark.every_database
def test_a_snooze_closes_only_its_own_allowance(project, queue, model):
    category = f"each:{model}"
    snoozer = queue.add(model, {"seconds": "10m"}, run_category=category)
    run_at = wait_until(lambda: queue.get(snoozer).run_at)
    behind = queue.add("echo", run_category=category)
    project.wait_for(queue.add("echo", run_category="each:other"), "Complete")
    let_others_run(queue)

    wait = queue.details(behind).waiting_for
    assert (
        f'"each" for the category "{category}" was closed by a snooze, and opens at' in wait.message
    )
    assert 0 < (wait.until - run_at).total_seconds() < 0.1
    assert [queue.get(task_id).number_of_trials for task_id in (snoozer, behind)] == [0, 0]


def test_a_closed_limit_opens_for_all_with_the_snoozed_task_first(project, queue):
    snoozer = queue.add("refused", {"seconds": 1.5}, run_category="one:a")
    behind = queue.add("echo", run_category="one:a")
    project.wait_for_start(snoozer)
    opens = wait_until(lambda: queue.get(snoozer).run_at)
    other = queue.add("echo", run_category="one:b")

    assert project.wait_for(other, "Complete").last_processed >= opens
    project.wait_for(behind, "Complete")
    assert project.starts(category="one:a") == [snoozer, snoozer, behind]


@pytest.mark.parametrize(("category", "limit"), [("each:plain", False), ("unlimited", True)])
def test_another_snooze_closes_nothing(project, queue, category, limit):
    queue.add("refused", {"seconds": "10m", "limit": limit}, run_category=category)

    project.wait_for(queue.add("echo", run_category=category), "Complete")
