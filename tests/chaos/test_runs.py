"""A short run on each database, and the proof that the checker can fail."""

import copy

import pytest

from tests.chaos.checker import CHECKS, violations
from tests.chaos.evidence import Timeline
from tests.chaos.faults import FAULTS
from tests.chaos.forgeries import FORGERIES
from tests.chaos.run import Options, run
from tests.chaos.summary import summary
from tests.support.mysql import ServerMissing
from tests.support.rabbitmq import RabbitMQMissing

pytestmark = pytest.mark.timeout(300)

SHORT = {"seed": 1, "tasks": 2000, "interval": 0.4, "lease": 2.0}
SMALL = {"seed": 1, "workload": "slow", "producers": 1, "processors": 2, "lease": 1.0}
SHARED = {"seed": 1, "workload": "shared", "tasks": 300, "producers": 1, "processors": 2}


@pytest.fixture(scope="module")
def evidence(module_database, tmp_path_factory):
    faults = 10 if module_database == "sqlite" else len(FAULTS)
    options = Options(database=module_database, faults=faults, broker=True, **SHORT)
    try:
        return run(options, tmp_path_factory.mktemp("chaos"))
    except (ServerMissing, RabbitMQMissing) as missing:
        pytest.skip(str(missing))


@pytest.mark.every_database
def test_every_promise_holds_under_every_kind_of_fault(evidence):
    timeline = Timeline(evidence)

    found = violations(timeline)

    assert not found, summary(timeline, found)
    assert evidence.faults.keys() == evidence.options.possible_faults.keys()
    assert len(timeline.tasks) > 0.9 * SHORT["tasks"]
    assert evidence.quota_used and timeline.metered and timeline.debounced and evidence.ticks
    assert evidence.bulk_ledger and any(len(each[2]) > 1 for each in timeline.chunk_events)
    assert any(row.model == "saga.undo" for row in evidence.side_rows)
    assert any(task.children for task in timeline.tasks.values())
    assert {s.is_shared for s in timeline.starts if s.task.row.model == "command"} == {False, True}
    assert any(start.task.row.model == "resident" for start in timeline.starts)
    assert {kind for _, kind, _ in timeline.strays} == {"fork", "thread"}
    outcomes = {event for events in timeline.process_events.values() for event in events}
    assert ("signal", "sent", None) in outcomes
    assert any(
        s.ending == "unstorable" and s.error_type == "DatabaseError" for s in timeline.starts
    )


def test_every_promise_holds_among_shared_tasks_that_hang_block_and_crash(
    module_database, tmp_path
):
    options = Options(database=module_database, faults=8, interval=1.0, **SHARED)
    try:
        timeline = Timeline(run(options, tmp_path))
    except ServerMissing as missing:
        pytest.skip(str(missing))

    found = violations(timeline)

    assert not found, summary(timeline, found)
    evidence = timeline.evidence
    assert evidence.events["shared worker retired"] and evidence.events["event loop blocked"]
    assert any(failure.is_shared_crash for failure in evidence.history)


def test_the_checker_catches_hung_threads_and_crashes_that_are_not_contained(tmp_path):
    # A loop that is blocked stays so in this run, and its tasks are not worth waiting for.
    options = Options(database="sqlite", sabotage="containment", faults=0, patience=8, **SHARED)

    assert {"no_overlap", "crashes_contained"} <= violations(
        Timeline(run(options, tmp_path))
    ).keys()


def test_each_check_has_forged_evidence():
    assert {check for check, _ in FORGERIES} == set(CHECKS)


def test_each_check_notices_forged_evidence(evidence):
    for check, forge in FORGERIES:
        forged = copy.deepcopy(evidence)
        forge(forged, Timeline(forged))
        assert check.__name__ in violations(Timeline(forged)), forge.__name__


def test_the_checker_catches_lost_payloads_and_repeated_ticks(tmp_path):
    options = Options(database="sqlite", sabotage="tenants", faults=0, tasks=4, **SMALL)

    found = violations(Timeline(run(options, tmp_path)))

    assert found.keys() == {"last_payloads_ran", "ticks_fired_once"}


def test_the_checker_catches_processors_that_do_not_exclude_each_other(tmp_path):
    options = Options(sabotage="exclusion", faults=0, tasks=40, **SMALL)

    assert "no_overlap" in violations(Timeline(run(options, tmp_path)))


def test_the_checker_catches_limits_that_are_not_shared(tmp_path):
    limited = SMALL | {"workload": "limited", "lease": 4.0}
    options = Options(sabotage="allowances", faults=0, tasks=200, **limited)

    # Whether a run exceeds `running` depends on its timing, so it gets a few attempts.
    missing = {"of its family ran", "sooner than its rate allows"}
    for attempt in range(6):
        found = violations(Timeline(run(options, tmp_path / str(attempt))))
        findings = " ".join(found.get("limits_kept", ()))
        if not (missing := {text for text in missing if text not in findings}):
            break

    assert not missing


def test_the_checker_catches_late_writes_that_are_not_fenced_off(tmp_path):
    freezes = {"kinds": ("freeze_past_lease",), "faults": 2, "interval": 1.5}
    options = Options(sabotage="fencing", tasks=60, **freezes, **SMALL)

    # On a busy machine a freeze can miss every task, and then there is no late write to catch.
    runs = (run(options, tmp_path / str(attempt)) for attempt in range(4))
    assert any("late_writes_refused" in violations(Timeline(each)) for each in runs)
