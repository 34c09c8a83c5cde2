"""The pool's decisions: what a batch reports, when a task is stopped, and when the pool grows."""

from math import inf

import pytest

from queued.domain import execution
from queued.domain.batch import BATCH_EXPIRY, LaneClaim
from queued.domain.execution import CLEANUP, Outcome, OutcomeKind
from queued.domain.rules import Rules
from queued.processor.pools.handle import UnexpectedMessage
from queued.processor.pools.pool import GrowthRule, shared_workers_to_start
from queued.processor.pools.serial import RunningBatch
from queued.processor.pools.timeouts import StopConditions
from queued.worker.protocol import TaskEnded
from tests.support.rows import lane_claim, task_row

SUCCESS = Outcome(OutcomeKind.RETURNED)
DIED = execution.worker_died("exited", 0)


@pytest.fixture
def batch():
    return RunningBatch([lane_claim("a", 1, 2, 3), lane_claim("b", 4, 5)], now=0.0)


def run(batch, *task_ids, at=0.0, ends_claim=False):
    batch.begin(0.0)
    for task_id in task_ids:
        batch.end_task(TaskEnded(task_id, at, ends_claim, SUCCESS))


def summary(results):
    """Return the ids started, the ids handed back, and whether the lane is free, per result."""
    return [
        ([row.id for row in each.started], [row.id for row in each.unstarted], each.frees_lane)
        for each in results
    ]


def test_a_finished_batch_has_one_result_per_lane(batch):
    run(batch, 1, 2, 3, 4, 5)

    assert summary(batch.finish()) == [([1, 2, 3], [], True), ([4, 5], [], True)]


def test_a_task_that_ends_its_claim_hands_the_rest_of_its_lane_back(batch):
    run(batch, 1, 4, ends_claim=True)

    assert summary(batch.finish()) == [([1], [2, 3], True), ([4], [5], True)]


def test_only_the_running_task_gets_the_outcome_of_a_crash(batch):
    run(batch, 1)

    results = batch.finish(DIED)

    assert summary(results) == [([1, 2], [3], True), ([], [4, 5], True)]
    assert results[0].outcomes == [SUCCESS, DIED]


def test_a_crash_before_the_batch_began_uses_no_trial(batch):
    assert summary(batch.finish(DIED)) == [([], [1, 2, 3], True), ([], [4, 5], True)]


def test_no_task_is_running_after_one_that_ended_past_the_expiry(batch):
    run(batch, 1, at=BATCH_EXPIRY * 2)

    assert summary(batch.finish(DIED)) == [([1], [2, 3], True), ([], [4, 5], True)]


def test_trimming_keeps_only_the_running_task_and_its_lane(batch):
    assert batch.trim() == [], "the worker may yet begin, and run them all"
    run(batch, 1)

    assert summary(batch.trim()) == [([1], [3], False), ([], [4, 5], True)]
    assert batch.trim() == []
    batch.end_task(TaskEnded(2, 9.0, False, SUCCESS))
    assert summary(batch.finish()) == [([2], [], True)]


@pytest.mark.parametrize("task_ids", [(2,), (1, 1), (1, 2, 3, 4, 5, 5)])
def test_the_outcome_of_a_task_that_is_not_running_is_refused(batch, task_ids):
    with pytest.raises(UnexpectedMessage):
        run(batch, *task_ids)


@pytest.mark.parametrize(
    ("columns", "cancelled", "at", "error_type"),
    [
        ({}, set(), 130, "Timeout"),
        ({"timeout": 60}, set(), 160, "Timeout"),
        ({"deadline": 1110}, set(), 110, "DeadlineExceeded"),
        ({"deadline": 1200}, {2}, 130, "Timeout"),
        ({"deadline": 1110}, {1}, 100, "Cancelled"),
        ({"deadline": 1110, "step": CLEANUP, "status": "Error"}, {1}, 130, "Timeout"),
    ],
)
def test_the_earliest_reason_stops_a_task(columns, cancelled, at, error_type):
    conditions = StopConditions(Rules(defaults={"timeout": 30}), cancelled, clock_offset=1000)

    stop = first_stop(conditions, task_row(1, **columns))

    assert (stop.at, stop.outcome.error_type) == (at, error_type)


def test_a_task_without_limits_is_never_stopped():
    assert first_stop(StopConditions(Rules()), task_row(1)) is None


@pytest.mark.parametrize(("workers", "busy", "to_start"), [(0, 0, 1), (1, 1, 1), (1, 0, 0)])
def test_the_first_two_workers_start_as_soon_as_none_is_free(workers, busy, to_start):
    assert GrowthRule().decide(1.0, workers, busy == workers, size=8) == (to_start, inf)


@pytest.mark.parametrize(("size", "to_start"), [(100, 6), (3, 1)])
def test_more_workers_start_once_all_have_been_busy_for_a_while(size, to_start):
    rule = GrowthRule()

    at_first, next_at = rule.decide(1.0, 2, True, size)

    assert (at_first, next_at) == (0, pytest.approx(1.03))
    assert rule.decide(1.031, 2, True, size) == (to_start, inf)


def test_workers_that_are_free_half_the_time_are_enough():
    rule = GrowthRule()

    started = [rule.decide(1 + step / 100, 2, step % 2 == 1, size=8)[0] for step in range(100)]

    assert not any(started)


def test_a_full_pool_does_not_grow():
    assert GrowthRule().decide(1.0, 1, True, size=1) == (0, inf)


def test_growth_waits_after_a_failed_start():
    rule = GrowthRule()

    assert rule.decide(1.0, 0, True, size=8, not_before=6.0) == (0, 6.0)
    assert rule.decide(6.0, 0, True, size=8, not_before=6.0) == (1, inf)


@pytest.mark.parametrize(
    ("active", "retired", "size", "to_start"),
    [(0, 0, 2, 1), (1, 0, 2, 1), (2, 0, 2, 0), (2, 0, 8, 2), (0, 2, 1, 1), (0, 3, 1, 0)],
)
def test_shared_workers_double_and_retired_ones_are_bounded(active, retired, size, to_start):
    assert shared_workers_to_start(active, retired, size) == to_start


def first_stop(conditions, row):
    return conditions.first_stop(row, LaneClaim(("a", 0), [row], 1, 0.0, []), started=100)
