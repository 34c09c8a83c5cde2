"""Describes one start of a task: the row given to a worker, and the outcome that it returns."""

from enum import IntEnum
from typing import Any, Final, NamedTuple

from queued.parsing.times import Duration, parse_duration

# The phases of a task, named after the methods of a service. The column `step` stores them.
RUN: Final = "run"
CHILDREN_HOOK: Final = "child_tasks_completed"
CLEANUP: Final = "cleanup"
# Stored in `step` while a parent waits for its children.
WAITING: Final = "waiting"

# A cleanup that is cut short by a crash is started at most this often.
CLEANUP_STARTS: Final = 3
# The error_type of a success whose result could not be stored.
UNSTORABLE_RESULT: Final = "UnstorableResult"

# For each hook, the field of `Policy` that says whether a service has it.
HOOK_FLAGS: Final = {CHILDREN_HOOK: "has_completed", CLEANUP: "has_cleanup"}

# `new_tuple(Kind, values)` builds a NamedTuple from all of its values, in half the time that its
# constructor takes. It checks nothing, so it is only for what is built once per task.
new_tuple: Final = tuple.__new__


class Policy(NamedTuple):
    """Says how one service's tasks run in one category."""

    max_executions: int = 10
    backoff: float = 10.0
    backoff_factor: float = 2.0
    max_backoff: float = 3600.0
    timeout: float | None = None
    on_failure: str | None = None
    limit: tuple[str, ...] = ()
    transactional: bool = False
    shared: bool = False
    has_completed: bool = False
    has_cleanup: bool = False
    isolation_level: str | None = None
    chunk: int | None = None
    chunk_wait: float = 0.0
    processors: tuple[str, ...] = ()


class TaskRow(NamedTuple):
    """Holds the columns of a ready task, as they were just before it was claimed."""

    id: int
    model: str
    run_category: str
    payload: str | None
    meta_data: str | None
    size: int  # of payload and meta_data together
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
    revision: int | None = None  # see store/tasks/debouncing.py
    run_alone: bool | None = None
    role: str | None = None  # see domain/checkpoints.py
    chunk_limit: int | None = None  # see domain/chunks.py

    @property
    def order(self) -> tuple[int, int, int, int]:
        """Return the key by which the tasks of a category run."""
        return -self.priority, self.place or self.id, -self.depth, self.id

    @property
    def phase(self) -> str:
        """Return the phase that starting it runs: RUN, CHILDREN_HOOK or CLEANUP."""
        if self.step == CLEANUP and self.status != "Pending":
            return CLEANUP
        return CHILDREN_HOOK if self.executed else RUN

    @property
    def is_trial(self) -> bool:
        """Tell whether starting it counts as a trial. The first start of a hook does not."""
        return self.status == "Pending" and self.step != CHILDREN_HOOK

    @property
    def trial(self) -> int:
        """Return `number_of_trials` as it is once the task has been claimed."""
        return self.number_of_trials + self.is_trial

    @property
    def needs_adopting(self) -> bool:
        """Tell whether a plain INSERT gave it a parent, and it has not started yet."""
        is_new = self.status == "Pending" and not self.number_of_trials
        return self.root_id is None and self.parent_id is not None and is_new

    @property
    def is_fresh(self) -> bool:
        """Tell whether its main code is next, and SQL has not replayed it or given it a parent."""
        if self.parent_id is not None and self.needs_adopting:
            return False
        return not self.step and not self.executed and self.finished is None

    def allowed_trials(self, policy: Policy) -> int:
        """Return its own `max_executions`, or else that of its policy. 0 is no limit."""
        return policy.max_executions if self.max_executions is None else self.max_executions

    def is_plain(self, policy: Policy) -> bool:
        """Tell whether this is a plain task, which is the one kind that shares a claim.

        A plain task is about to run its main code, and a plain success makes it Complete with
        nothing else to do. So plain tasks can be claimed together, and completed together.
        """
        has_hooks = policy.has_completed or policy.has_cleanup
        return self.is_fresh and not (self.holds or has_hooks)


class OutcomeKind(IntEnum):
    """Lists the ways in which a start can end."""

    RETURNED = 0
    RAISED = 1
    FAILED_PERMANENTLY = 2
    SNOOZED = 3
    DIED = 4
    INTERRUPTED = 5
    CANCELLED = 6
    # It sleeps, or waits for signals: see `Outcome.waits`.
    SUSPENDED = 7


# Looking a member up in its enum is slow, and this one is compared several times per task.
RETURNED: Final = OutcomeKind.RETURNED
# These give their trial back, and leave no row in the history.
POSTPONING: Final = (OutcomeKind.SNOOZED, OutcomeKind.SUSPENDED)


class Effects(NamedTuple):
    """Holds what a service asked to have stored together with its success."""

    children: list[dict[str, Any]]
    # Each is a message's id, routing key and body, and then its headers if it is traced.
    messages: list[tuple[str, ...]]
    # A called task's result with its classes, if JSON alone would lose them.
    typed_result: str | None = None


class Outcome(NamedTuple):
    """Says how one start of a task ended."""

    kind: OutcomeKind
    duration: float = 0.0
    result: str | None = None
    error_type: str | None = None
    error: str | None = None
    snooze: float = 0.0
    effects: Effects | None = None
    # A transactional service's worker has stored the success itself, and emptied any `effects`.
    stored: bool = False
    # The snooze also closes the task's allowances, or that of the limit with this name.
    closes_limit: bool | str = False
    # For each sleep or wait of a suspension: when it ends at the latest, its kind and its name.
    waits: tuple[tuple[float, str, str], ...] = ()
    # Its shared worker has ended, so any further trials need an ordinary one.
    ends_sharing: bool = False
    # It is that of a whole chunk, whose first task and size these are.
    chunk: tuple[int, int] | None = None
    # Of a chunk whose tasks have ended differently: their outcomes, or None for no start.
    parts: "list[Outcome | None] | None" = None

    @property
    def is_plain_success(self) -> bool:
        """Tell whether the service returned, and left only its result to store."""
        return self.kind == RETURNED and self.effects is None and self.error_type is None

    def without_result(self, cause: str) -> "Outcome":
        """Return this success as it is stored when its result cannot be."""
        return self._replace(result=None, error_type=UNSTORABLE_RESULT, error=cause)


class Snooze(Exception):
    """Raise it in a service to run the task again later, without using up a trial.

    With `limit`, the task's allowances close for as long, on all hosts. A name closes only one.
    """

    def __init__(self, seconds: Duration, limit: bool | str = False) -> None:
        super().__init__(seconds)
        self.seconds = parse_duration(seconds)
        self.limit = str.__str__(limit) if isinstance(limit, str) else bool(limit)


def timed_out(seconds: float, duration: float) -> Outcome:
    message = f"stopped after its timeout of {seconds:g} s"
    return Outcome(OutcomeKind.RAISED, duration, error_type="Timeout", error=message)


def deadline_passed(duration: float = 0.0) -> Outcome:
    return Outcome(
        OutcomeKind.FAILED_PERMANENTLY,
        duration,
        error_type="DeadlineExceeded",
        error="its deadline passed",
    )


def worker_died(how: str, duration: float) -> Outcome:
    return Outcome(OutcomeKind.DIED, duration, error_type="WorkerDied", error=f"its worker {how}")


class NotStarted(BaseException):
    """Tells a worker to hand a task back, because its service could not begin on it yet."""


def interrupted(why: str, duration: float = 0.0) -> Outcome:
    return Outcome(OutcomeKind.INTERRUPTED, duration, error_type="Interrupted", error=why)


def crashed_in_shared_worker(how: str, duration: float = 0.0) -> Outcome:
    """Return the outcome of a task that may or may not have caused its shared worker's end."""
    why = f"its shared worker {how}; any further trials run in an ordinary worker"
    return interrupted(why, duration)._replace(ends_sharing=True)


def cancelled(why: str = "cancelled on request", duration: float = 0.0) -> Outcome:
    return Outcome(OutcomeKind.CANCELLED, duration, error_type="Cancelled", error=why)


def refused(what: str, cause: Exception, *, final: bool) -> Outcome:
    """Return the outcome of a task for which the database has refused to store `what`."""
    kind = OutcomeKind.FAILED_PERMANENTLY if final else OutcomeKind.RAISED
    return Outcome(kind, error_type="DatabaseError", error=f"{what} was refused by {cause}")


def child_failed(child_id: int) -> Outcome:
    message = (
        f"child task {child_id} did not succeed, and break_on_child_fail is set; "
        "`queue retry` of this task replays its failed and cancelled children"
    )
    return Outcome(OutcomeKind.FAILED_PERMANENTLY, error_type="ChildFailed", error=message)
