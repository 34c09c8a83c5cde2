"""Claimed work on its way to a worker, and the news on its way back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from queued.model.execution import Outcome, TaskRow

# A category, and which of its seats: there is one seat unless concurrency is above 1.
Lane = tuple[str, int]

# A batch is about this much work, so only very quick tasks share a commit.
BATCH_SECONDS = 0.01
# It starts nothing later than this. The slack is for a busy machine.
BATCH_EXPIRY = 0.05
BATCH_BYTES = 1024 * 1024


@dataclass(slots=True)
class LaneClaim:
    """One lane's tasks in a batch, in order. They have the same parent."""

    lane: Lane
    heads: list[TaskRow]
    # The turn that claimed them, and its time.
    claim: int = 0
    claimed_at: float = 0.0
    # The ancestors' meta_data, from the root down.
    inherited: list[str] = field(default_factory=list)

    def with_heads(self, heads: list[TaskRow]) -> "LaneClaim":
        return LaneClaim(self.lane, heads, self.claim, self.claimed_at, self.inherited)


Batch = list[LaneClaim]


class LaneResult(NamedTuple):
    part: LaneClaim
    started: list[TaskRow]
    outcomes: list[Outcome]
    unstarted: list[TaskRow]
    # False while one of the part's tasks is still running.
    frees_lane: bool = True


class MetaUpdate(NamedTuple):
    task_id: int
    key: str
    value: str


class ProgressUpdate(NamedTuple):
    task_id: int
    done: float
    total: float | None


TaskUpdate = MetaUpdate | ProgressUpdate


class StatusChange(NamedTuple):
    """What became of a start, or of a task that ended without one, for the log."""

    id: int
    model: str
    category: str
    trial: int
    step: str
    status: str
    outcome: Outcome
    retry_in: float | None = None
