"""Reads the next tasks of the lanes that a cycle is about to free, in the fence's round trip.

The read comes before the outcomes are stored. It is therefore made only for outcomes that leave the
ready tasks as they are, and is used only if the cycle has made no task ready.
"""

from collections.abc import Callable, Iterable, Mapping

from queued.domain.execution import TaskRow
from queued.processor.dispatch.candidates import Candidates, by_category
from queued.processor.results import Unstored
from queued.store.session import Session


def categories_going_on(unstored: Unstored) -> dict[str, str]:
    """Return each result's category and model, or nothing unless all are simple successes."""
    found = {}
    for claim, _, outcomes, unstarted, frees_lane in unstored.results.values():
        row = claim.rows[0]
        if unstarted or not (frees_lane and outcomes[-1].is_plain_success):
            return {}
        if row.parent_id or row.holds:
            return {}
        found[row.run_category] = row.model
    return {} if unstored.updates else found


class ReadAhead:
    """Holds reads that follow the session's next statement. Some databases make none."""

    def __init__(self, session: Session, names_by_depth: Mapping[int, list[str]]) -> None:
        self._reads: list[tuple[Iterable[str], Callable[[], list[TaskRow]]]] = []
        for depth, names in names_by_depth.items():
            if rows := session.backend.read_ready_ahead(session, names, depth):
                self._reads.append((names, rows))

    def result(self) -> Candidates:
        """Wait for the reads. A category that was read, and has no ready task, gets no rows."""
        found: Candidates = {}
        for names, rows in self._reads:
            found |= {name: [] for name in names}
            found |= by_category(rows())
        return found
