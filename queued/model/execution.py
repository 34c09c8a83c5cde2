"""One start of a task: what is handed to a worker, what comes back, and what follows."""

from typing import TYPE_CHECKING, Any, Final, NamedTuple

if TYPE_CHECKING:
    from queued.model.rules import Policy

# The steps of a task, named after the methods of a service.
RUN: Final = "run"
CHILDREN_HOOK: Final = "child_tasks_completed"
CLEANUP: Final = "cleanup"
# Stored in `step` while a parent waits for its children.
WAITING: Final = "waiting"

CLEANUP_STARTS: Final = 3


class TaskRow(NamedTuple):
    """A task as it stood in its category's line, just before it was claimed."""

    id: int
    model: str
    run_category: str
    payload: str | None
    meta_data: str | None
    size: int
    status: str
    step: str | None
    number_of_trials: int
    trials_before: int | None
    priority: int
    max_executions: int | None
    timeout: float | None
    deadline: float | None
    parent_id: int | None
    root_id: int | None
    place: int | None
    depth: int
    executed: bool
    holds: bool
    processor_id: str | None
    last_processed: float | None
    finished: float | None
    due: float

    @property
    def next_step(self) -> str:
        if self.step == CLEANUP and self.status != "Pending":
            return CLEANUP
        return CHILDREN_HOOK if self.executed else RUN

    @property
    def is_trial(self) -> bool:
        """Whether starting it counts. The first go of a hook does not."""
        return self.status == "Pending" and self.step != CHILDREN_HOOK

    @property
    def trial(self) -> int:
        return self.number_of_trials + self.is_trial


# How a start ended. Plain numbers, because one crosses the pipe for every task.
RETURNED, RAISED, FAILED_PERMANENTLY, SNOOZED, DIED, INTERRUPTED, CANCELLED = range(7)


class Outcome(NamedTuple):
    kind: int
    duration: float = 0.0
    result: str | None = None
    error_type: str | None = None
    error: str | None = None
    snooze: float = 0.0
    # The children and the messages to store with a success.
    effects: tuple[list[dict[str, Any]], list[tuple[str, str, str]]] | None = None
    # A transactional service's worker has stored the success itself.
    stored: bool = False


def timed_out(seconds: float, duration: float) -> Outcome:
    message = f"stopped after its timeout of {seconds:g} s"
    return Outcome(RAISED, duration, error_type="Timeout", error=message)


def deadline_passed(duration: float = 0.0) -> Outcome:
    return Outcome(
        FAILED_PERMANENTLY, duration, error_type="DeadlineExceeded", error="its deadline passed"
    )


def worker_died(how: str, duration: float) -> Outcome:
    return Outcome(DIED, duration, error_type="WorkerDied", error=f"its worker {how}")


def interrupted(why: str, duration: float = 0.0) -> Outcome:
    return Outcome(INTERRUPTED, duration, error_type="Interrupted", error=why)


def cancelled(why: str = "cancelled on request", duration: float = 0.0) -> Outcome:
    return Outcome(CANCELLED, duration, error_type="Cancelled", error=why)


def child_failed(child_id: int) -> Outcome:
    message = f"child task {child_id} did not succeed, and break_on_child_fail is set"
    return Outcome(FAILED_PERMANENTLY, error_type="ChildFailed", error=message)


class RetryDecision(NamedTuple):
    status: str
    # Seconds until it is due again. None with Pending is at once; with Error, never.
    delay: float | None = None


def decide_retry(
    outcome: Outcome, trials_used: int, policy: "Policy", jitter: float
) -> RetryDecision:
    """What follows a start that did not succeed. `jitter` is a random number from 0 to 1."""
    if outcome.kind == CANCELLED:
        return RetryDecision("Cancelled")
    if outcome.kind == SNOOZED:
        return RetryDecision("Pending", outcome.snooze)
    if outcome.kind == FAILED_PERMANENTLY or is_last_trial(trials_used, policy.max_executions):
        return RetryDecision("Error")
    if outcome.kind == INTERRUPTED:
        return RetryDecision("Pending")
    return RetryDecision("Error", backoff(trials_used, policy.backoff, policy.max_backoff, jitter))


def is_last_trial(trial: int, max_executions: int) -> bool:
    return 0 < max_executions <= trial


def backoff(trial: int, first: float, longest: float, jitter: float) -> float:
    """Doubles with each trial, plus up to a quarter so that failures do not retry in step."""
    doubled = first * 2.0 ** min(max(trial - 1, 0), 64)
    return min(doubled * (1 + jitter / 4), longest)
