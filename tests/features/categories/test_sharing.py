"""Concurrency, rate limits and schedules, which two processors have to share."""

from itertools import accumulate

import pytest

from tests.support.waiting import wait_until

PROCESSORS = 2
SETTINGS = {
    "processor": {"workers": 3},
    "categories": {
        "wide": {"concurrency": 4},
        "shop:*": {"limit": "marketplace"},
        "slow": {"limit": "hourly"},
    },
    "services": {"priced": {"target": "services:priced", "limit": "marketplace"}},
    "limits": {"marketplace": {"rate": "4/250ms"}, "hourly": {"rate": "2/h"}},
    "schedules": {
        "tick": {
            "cron": "* * * * * *",
            "model": "echo",
            "payload": {"n": 1},
            "run_category": "tick",
        },
        "stuck": {"cron": "* * * * * *", "model": "fail", "run_category": "stuck"},
    },
}
SERVICES = """
    def priced(payload):
        pass
"""


def most_at_once(project, category):
    steps = [1 if e["event"] == "start" else -1 for e in project.journal(category=category)]
    return max(accumulate(steps))


def test_concurrency_is_filled_and_never_exceeded(project, queue, let_others_run, cause):
    ids = queue.add_many([{"model": "block", "run_category": "wide"}] * 30)

    wait_until(lambda: len(project.starts(category="wide")) >= 4)
    let_others_run()
    assert sorted(project.starts(category="wide")) == ids[:4]
    assert {queue.get(task_id).processor_id for task_id in ids[:4]} == {"p0", "p1"}
    assert cause(ids[4]) == ("behind", ids[0])

    project.open_gate()
    wait_until(lambda: queue.count(category="wide", status="Complete") == 30)
    assert sorted(project.starts(category="wide")) == ids
    assert most_at_once(project, "wide") == 4


@pytest.mark.every_database
def test_a_limit_is_shared_by_all_that_name_it_and_keeps_order(project, queue):
    tasks = [{"model": "echo", "run_category": f"shop:{n % 2}"} for n in range(10)]
    ids = queue.add_many([*tasks, *[{"model": "priced", "run_category": "prices"}] * 4])

    claims = sorted(project.wait_for(task_id, "Complete").last_processed for task_id in ids)

    gaps = [
        (fifth - first).total_seconds() for first, fifth in zip(claims, claims[4:], strict=False)
    ]
    assert min(gaps) >= 0.249
    assert project.starts(category="shop:0") == ids[:10:2]


def test_a_task_that_waits_for_a_limit_keeps_its_place_and_its_trials(
    project, queue, let_others_run, cause
):
    _, second, third, fourth = queue.add_many([{"model": "echo", "run_category": "slow"}] * 4)

    started = project.wait_for(second, "Complete").last_processed
    let_others_run()

    assert (cause(third), cause(fourth)) == (("rate_limit", None), ("rate_limit", third))
    details = queue.details(third)
    assert (details.task.number_of_trials, details.task.run_at) == (0, None)
    assert 3500 < (details.waiting_for.until - started).total_seconds() < 3700


@pytest.mark.every_database
def test_each_tick_adds_one_task_unless_the_last_is_unfinished(queue):
    wait_until(lambda: queue.count(category="tick") >= 3)

    ticks = queue.list(category="tick")
    assert len(ticks) <= (ticks[-1].created - ticks[0].created).total_seconds() + 2
    assert ticks[0].payload == {"n": 1}
    [stuck] = queue.list(category="stuck")
    assert [s.last_task_id for s in queue.schedules() if s.name == "stuck"] == [stuck.id]
