"""Describes claimed tasks on their way to a worker, and their results on the way back."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Final, NamedTuple

from queued.domain.execution import CLEANUP, Outcome, Policy, TaskRow

# A category, and which of its seats: there is one seat unless concurrency is above 1.
Lane = tuple[str, int]

# A batch holds about this much work, so only very quick tasks share a commit.
BATCH_SECONDS = 0.01
# A worker starts no task of a batch later than this. The slack is for a busy machine.
BATCH_EXPIRY = 0.05
BATCH_BYTES = 1024 * 1024
# With so much of payloads and meta_data, a cycle claims no more shared tasks, and a shared worker
# takes no more.
SHARED_BYTES = 64 * 1024 * 1024


class WorkerKind(IntEnum):
    """Lists the kinds of worker, each of which has a pool. A plain Enum is slow to hash."""

    ORDINARY = 1
    SHARED = 2

    @staticmethod
    def of(policy: Policy) -> "WorkerKind":
        return SHARED if policy.shared else ORDINARY


# Only ordinary workers take several tasks in one batch.
ORDINARY: Final = WorkerKind.ORDINARY
SHARED: Final = WorkerKind.SHARED


class LaneClaim(NamedTuple):
    """Holds the tasks that one cycle claimed in one lane, in order. They have the same parent."""

    lane: Lane
    rows: list[TaskRow]
    # The number of the cycle that claimed them, and its time on the database's clock.
    cycle: int
    claimed_at: float
    # The ancestors' meta_data, from the root down.
    inherited: list[str]
    # The kinds of outcome after which the next of the tasks may start.
    goes_on_after: tuple[int, ...] = ()
    # If it stands for a chunk, the chunk's own claims; and in those, the id of its first task.
    members: "Sequence[LaneClaim]" = ()
    leader: int | None = None

    @property
    def size(self) -> int:
        """Return the number of its tasks."""
        return sum(len(each.rows) for each in self.members) if self.members else len(self.rows)


# What one worker is given at once. It runs the claims one after another.
Batch = list[LaneClaim]


class LaneResult(NamedTuple):
    """Says which tasks of a claim were started, how each ended, and which were not started."""

    claim: LaneClaim
    started: list[TaskRow]
    outcomes: list[Outcome]
    unstarted: list[TaskRow]
    # False while one of the claim's tasks is still running.
    frees_lane: bool = True


def unstarted(batch: Batch) -> list[LaneResult]:
    """Return the results that hand all of a batch back, without using a trial."""
    return [LaneResult(claim, [], [], claim.rows) for claim in batch]


class MetaUpdate(NamedTuple):
    """Sets one key of a task's meta_data to a value, which is JSON text."""

    task_id: int
    key: str
    value: str
    # The running task that set it, if that is a descendant.
    set_by: int | None = None


class ProgressUpdate(NamedTuple):
    """Sets a task's progress."""

    task_id: int
    done: float
    total: float | None


TaskUpdate = MetaUpdate | ProgressUpdate


class StatusChange(NamedTuple):
    """Says what became of a start, or of a task that ended without one, for logs and metrics."""

    id: int
    model: str
    category: str
    trial: int
    phase: str
    status: str
    outcome: Outcome
    retry_in: float | None = None

    @property
    def is_final_error(self) -> bool:
        return self.status == "Error" and self.retry_in is None and self.phase != CLEANUP
