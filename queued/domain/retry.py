"""Decides what follows a start that did not succeed."""

from contextlib import suppress
from math import inf
from typing import NamedTuple

from queued.domain.execution import POSTPONING, Outcome, OutcomeKind, Policy
from queued.errors import InvalidInput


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
    return RetryDecision("Error", backoff(trials_used, policy, jitter))


def is_last_trial(trial: int, max_executions: int) -> bool:
    return 0 < max_executions <= trial


def backoff(trial: int, policy: Policy, jitter: float) -> float:
    """Return the wait before the next trial, which grows by `backoff_factor` each time.

    Up to a quarter is added, so that tasks that failed together do not retry together.
    """
    try:
        grown = policy.backoff and policy.backoff * policy.backoff_factor ** max(trial - 1, 0)
    except OverflowError:
        grown = inf
    return min(grown * (1 + jitter / 4), policy.max_backoff)


def check_backoff_factor(given: object) -> float:
    """Return the factor as a number. It may be text, which is what the environment gives."""
    with suppress(ValueError):
        if 1 <= (factor := float(str(given))) < inf:
            return factor
    raise InvalidInput(f"backoff_factor must be a number of at least 1, such as 2, not {given!r}")
