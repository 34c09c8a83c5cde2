"""Making batches of about 10 ms of work from the heads of lanes."""

from dataclasses import dataclass, field

from queued.model.batch import BATCH_BYTES, BATCH_SECONDS, Batch, Lane, LaneClaim
from queued.model.execution import CLEANUP, TaskRow
from queued.model.rules import Policy
from queued.processor.dispatch.pace import Pace
from queued.processor.dispatch.rate_limiter import RateLimiter
from queued.store.tasks import claiming
from queued.store.tasks.lifecycle import Transaction

# Behind others in a batch, such a task could start after its deadline.
_NEAR_DEADLINE = 1.0


@dataclass(slots=True)
class _OpenBatch:
    tasks: int
    seconds: float = BATCH_SECONDS
    size: int = BATCH_BYTES
    parts: Batch = field(default_factory=list)


class BatchBuilder:
    def __init__(
        self,
        changes: Transaction,
        pace: Pace,
        throttle: RateLimiter,
        slots: int,
        batch_size: int,
        budget: int | None,
    ) -> None:
        self.batches: list[Batch] = []
        # A head was found to need something other than a start, so its lane wants another look.
        self.disturbed = False
        self._changes = changes
        self._pace = pace
        self._throttle = throttle
        self._slots = slots
        self._batch_size = batch_size
        self._budget = slots * batch_size if budget is None else budget
        self._open: list[_OpenBatch] = []

    @property
    def has_room(self) -> bool:
        return self._budget > 0 and (len(self.batches) < self._slots or bool(self._open))

    def add(self, lane: Lane, heads: list[TaskRow]) -> int | None:
        """How many of the heads it took. None if there was no room for the first."""
        changes, first = self._changes, heads[0]
        category = changes.rules.category(lane[0])
        policy = changes.rules.policy(first.model, category)
        alone = self._goes_alone(first, policy)
        if (room := self._room_for(first, alone)) is None:
            return None
        taken = self._alone(first, policy) if alone else self._fill(room, heads, policy)
        if taken:
            if not room.parts:
                self.batches.append(room.parts)
                self._open.append(room)
            room.parts.append(LaneClaim(lane, taken, 0, self._changes.now, []))
            self._budget -= len(taken)
            if alone or room.tasks <= 0 or room.seconds < self._pace.cost(taken[-1].model):
                self._open = [other for other in self._open if other is not room]
        return len(taken)

    def _room_for(self, head: TaskRow, alone: bool) -> _OpenBatch | None:
        if self._budget <= 0:
            return None
        if len(self.batches) < self._slots:
            return _OpenBatch(self._batch_size)
        cost = self._pace.cost(head.model)
        for room in () if alone else self._open:
            if cost <= room.seconds and head.size <= room.size:
                return room
        return None

    def _goes_alone(self, head: TaskRow, policy: Policy) -> bool:
        """A crash counts a trial for all of a batch, so a task on its last one shares none."""
        allowed = policy.max_executions if head.max_executions is None else head.max_executions
        return bool(
            0 < allowed <= head.number_of_trials + 1 - (head.trials_before or 0)
            or policy.transactional
            or head.step
            or head.executed
            or head.finished is not None
            or (head.deadline is not None and head.deadline < self._changes.now + _NEAR_DEADLINE)
        )

    def _alone(self, head: TaskRow, policy: Policy) -> list[TaskRow]:
        overdue = head.deadline is not None and head.deadline <= self._changes.now
        if overdue and head.phase != CLEANUP:
            self.disturbed = True
            return []
        limit = policy.limit if head.is_trial else None
        if limit and not self._throttle.take(limit, head.run_category):
            return []
        if head.executed or head.finished is not None:
            prepared = claiming.prepare(self._changes, head)
            self.disturbed |= prepared is None
            return [prepared] if prepared else []
        return [head]

    def _fill(self, room: _OpenBatch, heads: list[TaskRow], policy: Policy) -> list[TaskRow]:
        rules, first, count = self._changes.rules, heads[0], 0
        model, cost = first.model, self._pace.cost(first.model)
        for head in heads[: min(room.tasks, self._budget)]:
            if head.model != model:
                model, cost = head.model, self._pace.cost(head.model)
                policy = rules.policy(model, rules.category(head.run_category))
            if count and (
                cost > room.seconds
                or head.size > room.size
                or head.parent_id != first.parent_id
                or self._goes_alone(head, policy)
            ):
                break
            if policy.limit and not self._throttle.take(policy.limit, head.run_category):
                break
            count += 1
            room.seconds -= cost
            room.size -= head.size
            if policy.has_completed or policy.has_cleanup:
                break  # Its hook comes before the next task.
        room.tasks -= count
        return heads[:count]
