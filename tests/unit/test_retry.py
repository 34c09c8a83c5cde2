import pytest

from queued import InvalidInput, service
from queued.domain.execution import Outcome, OutcomeKind, Policy
from queued.domain.retry import backoff, decide_retry

POLICY = Policy(max_executions=3, backoff=10, max_backoff=3600)


@pytest.mark.parametrize(
    ("kind", "trials_used", "status", "delay"),
    [
        (OutcomeKind.RAISED, 1, "Error", 10),
        (OutcomeKind.RAISED, 2, "Error", 20),
        (OutcomeKind.RAISED, 3, "Error", None),
        (OutcomeKind.RAISED, 4, "Error", None),
        (OutcomeKind.DIED, 1, "Error", 10),
        (OutcomeKind.FAILED_PERMANENTLY, 1, "Error", None),
        (OutcomeKind.INTERRUPTED, 2, "Pending", None),
        (OutcomeKind.INTERRUPTED, 3, "Error", None),
        (OutcomeKind.CANCELLED, 1, "Cancelled", None),
        (OutcomeKind.CANCELLED, 3, "Cancelled", None),
    ],
)
def test_the_next_status_follows_from_the_outcome_and_the_trials(kind, trials_used, status, delay):
    assert decide_retry(Outcome(kind), trials_used, POLICY, jitter=0) == (status, delay)


def test_a_snooze_is_granted_even_on_the_last_trial():
    snoozed = Outcome(OutcomeKind.SNOOZED, snooze=90)

    assert decide_retry(snoozed, 3, POLICY, jitter=1) == ("Pending", 90)


def test_without_a_limit_a_task_is_retried_for_ever_at_the_longest_backoff():
    unlimited = POLICY._replace(max_executions=0)

    assert decide_retry(Outcome(OutcomeKind.RAISED), 10**6, unlimited, jitter=0) == ("Error", 3600)


def test_jitter_adds_up_to_a_quarter_but_never_passes_the_longest_backoff():
    assert backoff(3, POLICY, jitter=1) == 50
    assert backoff(3, POLICY._replace(max_backoff=45), jitter=1) == 45


def test_by_default_ten_trials_span_about_an_hour_and_a_half():
    failure = Outcome(OutcomeKind.RAISED)

    *waits, last = (decide_retry(failure, n, Policy(), jitter=0.25).delay for n in range(1, 11))

    assert last is None
    assert sum(waits) == pytest.approx(90 * 60, rel=0.01)


@pytest.mark.parametrize(("factor", "waits"), [(1, [10, 10, 10]), (1.5, [10, 15, 22.5])])
def test_the_factor_sets_how_fast_the_wait_grows(factor, waits):
    policy = POLICY._replace(backoff_factor=factor)

    assert [backoff(trial, policy, jitter=0) for trial in (1, 2, 3)] == waits


def test_no_backoff_stays_none_however_many_trials_there_are():
    assert backoff(10**6, POLICY._replace(backoff=0), jitter=1) == 0


@pytest.mark.parametrize("factor", [0.5, 0, "fast", True, float("nan"), float("inf")])
def test_a_factor_that_is_no_number_from_one_up_is_refused(factor):
    with pytest.raises(InvalidInput, match="backoff_factor must be a number of at least 1"):
        service("shop.label", backoff_factor=factor)
