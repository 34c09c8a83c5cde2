import pytest

from queued.model.execution import Outcome, OutcomeKind
from queued.model.retry import backoff, decide_retry
from queued.model.rules import Policy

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
    assert backoff(3, first=10, longest=3600, jitter=1) == 50
    assert backoff(3, first=10, longest=45, jitter=1) == 45
