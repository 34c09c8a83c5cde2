"""Decides what follows a start that did not succeed."""

from typing import NamedTuple

from queued.model.execution import POSTPONING, Outcome, OutcomeKind
from queued.model.rules import Policy


class RetryDecision(NamedTuple):
    """Names the next status of a task, and when it runs again."""

    status: str
    # Seconds until it is due again. None with Pending is at once; with Error, never.
    delay: float | None = None


def decide_retry(
    outcome: Outcome, trials_used: int, policy: Policy, jitter: float
) -> RetryDecision:
    """Decide whether the task is retried, and when. `jitter` is a random number from 0 to 1."""
    if outcome.kind == OutcomeKind.CANCELLED:
        return RetryDecision("Cancelled")
    if outcome.kind in POSTPONING:
        return RetryDecision("Pending", outcome.snooze)
    if outcome.kind == OutcomeKind.FAILED_PERMANENTLY or is_last_trial(
        trials_used, policy.max_executions
    ):
        return RetryDecision("Error")
    if outcome.kind == OutcomeKind.INTERRUPTED:
        return RetryDecision("Pending")
    return RetryDecision("Error", backoff(trials_used, policy.backoff, policy.max_backoff, jitter))


def is_last_trial(trial: int, max_executions: int) -> bool:
    return 0 < max_executions <= trial


def backoff(trial: int, first: float, longest: float, jitter: float) -> float:
    """Return the wait before the next trial, which doubles each time.

    Up to a quarter is added, so that tasks that failed together do not retry together.
    """
    doubled = first * 2.0 ** min(max(trial - 1, 0), 64)
    return min(doubled * (1 + jitter / 4), longest)
