"""A batch in a worker's hands: which task it is on, and what can be reported."""

from collections import deque

from queued.model.batch import BATCH_EXPIRY, Batch, LaneClaim, LaneResult, unstarted
from queued.model.execution import Outcome, TaskRow


class RunningBatch:
    def __init__(self, batch: Batch, now: float) -> None:
        # When the batch was sent, then when the current task began.
        self.since = now
        self.expires = now + BATCH_EXPIRY
        self.begun = False
        # Only the current task is left, so stopping the worker stops no other.
        self.trimmed = len(batch) == 1 and len(batch[0].rows) == 1
        self._parts: deque[LaneClaim] = deque(batch)
        self._outcomes: list[Outcome] = []
        self._reports: list[LaneResult] = []

    @property
    def current(self) -> TaskRow | None:
        """The task that is running, or is about to."""
        if not self._parts or self.since > self.expires:
            return None
        return self._parts[0].rows[len(self._outcomes)]

    def begin(self, instant: float) -> None:
        self.begun, self.since, self.expires = True, instant, instant + BATCH_EXPIRY

    def end_task(self, instant: float, ends_part: bool, outcome: Outcome) -> None:
        self.since = instant
        outcomes, part = self._outcomes, self._parts[0]
        outcomes.append(outcome)
        if ends_part or len(outcomes) == len(part.rows):
            count = len(outcomes)
            self._reports.append(LaneResult(part, part.rows[:count], outcomes, part.rows[count:]))
            self._parts.popleft()
            self._outcomes = []

    def trim(self) -> list[LaneResult]:
        """All but the current task. The batch has expired, and its reports were read since."""
        self.trimmed = True
        if (current := self.current) is None:
            return self.finish()
        part, count = self._parts.popleft(), len(self._outcomes)
        rest = LaneResult(part, part.rows[:count], self._outcomes, part.rows[count + 1 :], False)
        reports = [*self._reports, rest, *unstarted(list(self._parts))]
        self._parts = deque([part._replace(rows=[current])])
        self._outcomes, self._reports = [], []
        return reports

    def finish(self, outcome: Outcome | None = None) -> list[LaneResult]:
        """Nothing more will run. `outcome` is that of the current task, if it had begun."""
        if outcome is not None and self.begun and self.current is not None:
            self.end_task(self.since, True, outcome)
        if self._outcomes:
            part, count = self._parts.popleft(), len(self._outcomes)
            done = LaneResult(part, part.rows[:count], self._outcomes, part.rows[count:])
            self._reports.append(done)
        reports = [*self._reports, *unstarted(list(self._parts))]
        self._parts, self._outcomes, self._reports = deque(), [], []
        return reports
