"""Defines the reports that the client returns to operators."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from queued.domain.checkpoints import SLEEP, UNDO
from queued.domain.task import TaskRecord, Trial
from queued.domain.waiting import CLOSED_LIMIT, END_OF_HOLD, RATE_LIMIT, Block
from queued.formatting import first_line, short_duration, utc
from queued.parsing.patterns import matches
from queued.parsing.times import from_epoch
from queued.payloads.exact_numbers import dumps

_COMPLAINTS = 3
_NOT_SUCCEEDED = {"Error", "Cancelled"}
MOST_BLOCKED = 1000


@dataclass(frozen=True)
class CategoryStatus:
    """Describes one category or, with `categories` above 1, all those folded into a prefix."""

    run_category: str
    categories: int
    counts: dict[str, int]
    # Seconds since the oldest task that is due was added.
    oldest_wait: float | None
    # How many of the categories are paused or held, and when a closed window opens.
    paused: int
    held: int
    opens_at: datetime | None
    # A task that holds one of the categories.
    held_by: int | None = None
    # How many of them wait for anything else, such as a limit, and the wait that ends first.
    blocked: int = 0
    blocked_by: "WaitingFor | None" = None
    # How many of them are running a task, or could start one.
    runnable: int = 0


@dataclass(frozen=True)
class Problem:
    """Says what work is not getting done, and why.

    A processor's `kind` is one of: worker, database, task, schedule, takeover. The first two affect
    all of its categories. The queue's own are overdue and hung.
    """

    kind: str
    # A processor's follows its name, as in "cannot start a worker: ...".
    message: str
    # The category that has stalled, and the task at which it has.
    run_category: str | None = None
    task_id: int | None = None


@dataclass(frozen=True)
class ProcessorStatus:
    """Describes a registered processor, which may be alive or silent."""

    name: str
    host: str
    pid: int
    workers: int
    # The patterns that it serves; none means all.
    categories: list[str]
    lanes: int
    started: datetime
    last_seen: datetime
    alive: bool
    problems: list[Problem] = field(default_factory=list)
    # How many shared tasks it may run at once, and was running about a second ago.
    slots: int = 0
    slots_in_use: int = 0

    def complaints(self, category: str | None = None) -> list[str]:
        """Describe the first few problems that bear on a category or a prefix, or on any."""
        found = [
            f'processor "{self.name}" {problem.message}'
            for problem in self.problems
            if category is None
            or problem.run_category is None
            or matches(category, problem.run_category)
        ]
        if len(found) > _COMPLAINTS + 1:
            more = len(found) - _COMPLAINTS
            found[_COMPLAINTS:] = [f'processor "{self.name}" lists {more} more problems']
        return found


@dataclass(frozen=True)
class QueueStatus:
    """Describes the whole queue: its categories, processors and pauses."""

    categories: list[CategoryStatus]
    processors: list[ProcessorStatus]
    paused: list[str]
    unsent_messages: int
    # Things worth knowing, as sentences.
    notes: list[str]
    # When the Complete and Cancelled tasks were counted, if not just now. Other counts are exact.
    finished_as_of: datetime | None = None
    # The overdue schedules and the hung tasks.
    problems: list[Problem] = field(default_factory=list)
    # Those of the notes that rest on the counts.
    advice: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ErrorGroup:
    """Counts the failed tasks that have one service and one type of error."""

    model: str
    error_type: str | None
    count: int
    # How many of them will not be retried.
    final: int
    last_id: int
    last_failed: datetime | None
    # The first line of the latest error.
    message: str
    # How many of them are undo tasks, whose work is left half done.
    undos: int = 0


@dataclass(frozen=True)
class WaitingFor:
    """Says why a task is not running.

    `reason` is one of: behind, held, paused, window, rate_limit, running_limit, retry, delayed,
    debounced, children, sleep, signal, call, no_processor, dead_processor, stalled, no_worker,
    rank, slot, turn, worker, unknown_service, locked, chunk.
    """

    reason: str
    message: str
    task_id: int | None = None
    until: datetime | None = None
    # The name of the signal that it waits for.
    signal: str | None = None

    @classmethod
    def from_block(cls, block: Block, task_id: int | None = None) -> "WaitingFor":
        """Put a category's block into words, for one of its tasks or for all."""
        until = from_epoch(block.until)
        reason = RATE_LIMIT if block.reason == CLOSED_LIMIT else block.reason
        message = f"{block.message} {utc(until)}" if until else block.message
        return cls(reason, message, None if block.task_id == task_id else block.task_id, until)


@dataclass(frozen=True)
class Checkpoint:
    """Describes one record of a task. `kind` is checkpoint, sleep, signal, call or undo."""

    name: str
    kind: str
    step: str
    started: datetime
    # None while a sleep or a wait is under way.
    finished: datetime | None
    # When a sleep ends, or a wait times out.
    until: datetime | None
    # A checkpoint's result or a signal's value. One above 64 KiB is left out.
    value: Any
    value_left_out: bool
    timed_out: bool
    # The exception that the workflow has caught, or "cancelled" if it has stopped waiting.
    error: str | None = None
    # Of a call or an undo: its service, its first child, and how many children have each status.
    model: str | None = None
    child_id: int | None = None
    child_counts: dict[str, int] = field(default_factory=dict)

    @property
    def has_failed(self) -> bool:
        return bool(self.error or self.timed_out or self.child_counts.keys() & _NOT_SUCCEEDED)

    def took(self) -> str:
        """Say how long it lasted, or nothing if it is under way."""
        if self.finished is None or self.kind == UNDO:
            return ""
        return short_duration((self.finished - self.started).total_seconds())

    def outcome(self, task_is_final: bool) -> str:
        """Say how it has ended, or until when it lasts."""
        if self.error:
            return self.error
        if sum(self.child_counts.values()) == 1:
            return f"task {self.child_id} ({self.model}): {', '.join(self.child_counts)}"
        if self.child_counts:
            counts = ", ".join(f"{n:,} {status}" for status, n in self.child_counts.items())
            return f"tasks from {self.child_id} on: {counts}"
        if self.kind == UNDO:
            return f"{self.model}, {'not run' if task_is_final else 'if this task fails'}"
        if self.finished is None:
            if task_is_final:
                return "not finished"
            state = "asleep" if self.kind == SLEEP else "waiting"
            return f"{state} until {utc(self.until)}" if self.until else state
        if self.timed_out:
            return "timed out"
        if self.value_left_out:
            return "a value too large to show"
        if self.value is None:
            return "done"
        return first_line(dumps(self.value, ensure_ascii=False), most=200)


@dataclass(frozen=True)
class Progress:
    """Says how much of its work a task has done."""

    done: float
    total: float | None


@dataclass(frozen=True)
class TreeNode:
    """Describes a task and some of its children. `child_counts` counts them all."""

    id: int
    model: str
    status: str
    run_category: str
    progress: Progress | None
    child_counts: dict[str, int]
    children: list["TreeNode"]


@dataclass(frozen=True)
class OldPayload:
    """Holds the payload that a task had until an edit. It is text if it was no JSON object."""

    edited: datetime | None
    payload: object


@dataclass(frozen=True)
class TaskDetails:
    """Describes one task, with its history, its tree and why it waits."""

    task: TaskRecord
    history: list[Trial]
    progress: Progress | None
    waiting_for: WaitingFor | None
    # From the root down to the parent.
    ancestors: list[int]
    tree: TreeNode
    # Whether its next or present start is in a shared worker.
    shared: bool = False
    # True if it is not shared only because a shared worker ended while running it.
    crashed_while_shared: bool = False
    checkpoints: list[Checkpoint] = field(default_factory=list)
    # True if it was cancelled while it runs, and has yet to be stopped.
    stopping: bool = False
    # If it holds its category: how many tasks are due behind it, counted up to MOST_BLOCKED.
    blocks: int | None = None
    old_payloads: list[OldPayload] = field(default_factory=list)
    # What a failure means for its category: continue, wait or hold.
    on_error: str = "continue"
    # The end of its log, and what operators have done to it, oldest first.
    log: list["LogLine"] = field(default_factory=list)
    audit: list["AuditEntry"] = field(default_factory=list)
    # If `queue db import` has copied it: the old table, and its id there.
    imported_from: str | None = None
    old_id: int | None = None

    def origin(self) -> str | None:
        """Say which row of an old table the task was copied from, if any."""
        return self.imported_from and f"{self.old_id} in {self.imported_from}"

    def blocking(self) -> str | None:
        """Say in words what the task blocks. None if it does not hold its category."""
        if self.blocks is None:
            return None
        count = f"at least {self.blocks:,}" if self.blocks >= MOST_BLOCKED else f"{self.blocks:,}"
        return (
            f'nothing else in "{self.task.run_category}" starts until this task '
            f"{END_OF_HOLD[self.on_error]}; tasks due behind it: {count}"
        )

    def sharing(self) -> str | None:
        """Say in words whether the task is shared. None if it was never meant to be."""
        if self.crashed_while_shared:
            return "no longer, because its shared worker died or was killed"
        return "yes" if self.shared else None


@dataclass
class Changes:
    """Says what `retry` or `cancel` changed, or would change."""

    ids: list[int] = field(default_factory=list)
    descendants: int = 0
    # Tasks that were running: they stay Processing until their worker is stopped.
    stopping: list[int] = field(default_factory=list)
    # Held categories that move again.
    released: list[str] = field(default_factory=list)
    # Of a retry: the selected tasks that were Complete, and the parents that stay final.
    repeated: list[int] = field(default_factory=list)
    final_parents: list[int] = field(default_factory=list)
    # Of a retry: the selected tasks that were left alone, as they are Complete and have no child.
    skipped: list[int] = field(default_factory=list)
    # Of a retry: the selected tasks that are Cancelled instead, as a debounced task has their key.
    replaced: list[int] = field(default_factory=list)
    # Of a retry: the selected tasks that were left alone, as they have unfinished undo tasks, or as
    # the workflow that called them has gone on without them.
    undoing: list[int] = field(default_factory=list)
    left_behind: list[int] = field(default_factory=list)
    # Of a cancel: the ancestors that fail through break_on_child_fail, and how many more tasks of
    # their trees that cancels.
    failed_ancestors: list[int] = field(default_factory=list)
    relatives: int = 0

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Reload:
    """Says what became of the request that one processor reload.

    `state` is asked, loading, reloaded, refused, silent, stopped or skipped.
    """

    name: str
    host: str
    pid: int
    state: str
    reason: str | None = None


@dataclass
class Edits:
    """Says what `edit` changed, or would change."""

    ids: list[int] = field(default_factory=list)
    # How many tasks had the wanted payload already.
    unchanged: int = 0
    # Tasks that were left as they are, because they started or got another payload meanwhile.
    skipped: list[int] = field(default_factory=list)
    # Tasks that were left as they are, because their payload is not a JSON object.
    unreadable: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class ScheduleStatus:
    """Describes a schedule, with its next ticks and its last task."""

    name: str
    cron: str
    timezone: str
    model: str
    run_category: str
    # In the schedule's zone. The first is in the past if no processor has fired it yet.
    upcoming: list[datetime]
    last_task_id: int | None
    last_status: str | None
    payload: dict[str, Any] = field(default_factory=dict)
    # Whether it is in the database, and not in the configuration.
    stored: bool = False
    # When a processor last fired or skipped a tick.
    last_tick: datetime | None = None
    # The ticks that were skipped since its last task was added, and whether that is still going on.
    skipped: int = 0
    skipping: bool = False
    # When the latest of its tasks to succeed did so.
    last_success: datetime | None = None


@dataclass(frozen=True)
class LimitStatus:
    """Describes a limit or, with a `key`, one of its allowances."""

    name: str
    key: str | None
    per: str | None
    # The values that apply, and whether any of them was set at run time for this very line.
    rate: str | None
    running: int | None
    is_set: bool
    # The starts that count towards the rate, if it has a count of its own, and the tasks that run.
    recent_starts: int | None
    running_now: int
    closed_until: datetime | None
    # The tasks that are due in the categories that it has blocked, counted up to 10,000.
    waiting: int


@dataclass(frozen=True)
class LogLine:
    """Holds one record that a task has logged, or one line that it has printed."""

    # It rises within a task's log.
    id: int
    trial: int
    at: datetime
    # That of a record, such as "info", or else "stdout" or "stderr".
    level: str
    text: str


@dataclass(frozen=True)
class AuditEntry:
    """Says who changed the queue, when, how and why."""

    id: int
    at: datetime
    by: str
    # The name of the method, such as "cancel", and what it was given.
    action: str
    subject: str
    reason: str | None
    # How many tasks it affected.
    tasks: int
