"""Describes a *chunk*: tasks of one model, from any number of lanes, that share one call.

Pools and workers see a chunk as one claim of one task, which stands for all. Its result is divided
among the real claims when it comes back. A task whose whole chunk has failed gets a `chunk_limit`
of half that size, so that its retries close in on whichever task was the cause.
"""

from collections.abc import Iterator, Sequence

from queued.domain.batch import LaneClaim, LaneResult
from queued.domain.execution import RETURNED, RUN, Outcome, Policy, TaskRow
from queued.domain.retry import is_last_trial

MAX_CHUNK = 10_000
# The most that a chunk's payloads and meta_data can total, unless it has only one task.
CHUNK_BYTES = 8 * 1024 * 1024


def is_chunked(row: TaskRow, policy: Policy) -> bool:
    """Tell whether a task's next start is in a chunk. Its hooks are not."""
    return bool(policy.chunk) and row.phase == RUN


def largest_for(row: TaskRow, policy: Policy) -> int:
    """Return the size of the largest chunk that a task may be in."""
    allowed = row.allowed_trials(policy)
    trial = row.number_of_trials + 1 - (row.trials_before or 0)
    if not row.is_fresh or (allowed != 1 and is_last_trial(trial, allowed)):
        return 1
    return min(policy.chunk or 1, row.chunk_limit or MAX_CHUNK)


def as_one_claim(claims: Sequence[LaneClaim]) -> LaneClaim:
    """Return the claim that stands for a chunk. Its deadline is the last of its tasks'."""
    rows = [row for claim in claims for row in claim.rows]
    deadlines = [row.deadline for row in rows if row.deadline is not None]
    deadline = max(deadlines) if len(deadlines) == len(rows) else None
    first = rows[0]._replace(deadline=deadline, size=sum(row.size for row in rows))
    members = [claim._replace(leader=first.id) for claim in claims]
    return claims[0]._replace(rows=[first], members=members, goes_on_after=())


def shared_by_all(whole: Outcome, leader: int, size: int) -> Outcome:
    """Return the outcome that each task gets from that of its whole chunk."""
    return whole._replace(duration=whole.duration / size, chunk=(leader, size), parts=None)


def divided(result: LaneResult) -> Iterator[LaneResult]:
    """Turn the result of a claim that stands for a chunk into those of its own claims."""
    claim = result.claim
    parts: list[Outcome | None] = [None] * claim.size
    for whole in result.outcomes:
        parts = whole.parts or [shared_by_all(whole, claim.rows[0].id, claim.size)] * claim.size
    return results_of(claim.members, parts)


def results_of(
    claims: Sequence[LaneClaim], parts: Sequence[Outcome | None]
) -> Iterator[LaneResult]:
    """Give each claim of a chunk the outcomes of its tasks."""
    remaining = iter(parts)
    for claim in claims:
        result = LaneResult(claim, [], [], [])
        for row, outcome in zip(claim.rows, remaining):  # noqa: B905 (it takes only its own)
            if outcome is None:
                result.unstarted.append(row)
            else:
                result.started.append(row)
                result.outcomes.append(outcome)
        yield result


def passed_by_failure(result: LaneResult) -> list[int]:
    """Return the tasks that were rolled back because of a later one, and must stay ahead of it."""
    failed = (row for row, o in zip(result.started, result.outcomes, strict=True) if o.kind)
    last = max((row.order for row in failed), default=None)
    keeps_order = result.claim.goes_on_after == (RETURNED,)
    return [row.id for row in result.unstarted if keeps_order and last and row.order < last]
