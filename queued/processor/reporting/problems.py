"""Collects what a processor cannot start or store, for its log and for its heartbeat to publish."""

import threading
from collections.abc import Sequence
from typing import Any

from queued.reports.types import Problem

# A transient error becomes a problem once it has gone on for this long.
LASTING_SECONDS = 5.0


class Problems:
    """Holds the present problems of each part of a processor. Any thread may use it."""

    def __init__(self, log: Any) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._by_source: dict[str, Sequence[Problem]] = {}

    @property
    def current(self) -> list[Problem]:
        """Return them all, those that affect every category first."""
        with self._lock:
            found = [problem for each in self._by_source.values() for problem in each]
        return sorted(found, key=lambda problem: problem.kind not in ("worker", "database"))

    def report(self, source: str, problems: Sequence[Problem]) -> None:
        """Replace the problems of one part, and log those that have begun or ended."""
        before = self._by_source.get(source, ())
        if problems == before or not (problems or before):
            return
        with self._lock:
            self._by_source[source] = problems
        old, new = _by_subject(before), _by_subject(problems)
        for subject in new.keys() - old.keys():
            self._log.error("work stalled", **dict(subject), reason=new[subject].message)
        for subject in old.keys() - new.keys():
            self._log.warning("work resumed", **dict(subject))


def _by_subject(problems: Sequence[Problem]) -> dict[tuple[tuple[str, str | int], ...], Problem]:
    """Key problems by what they are about, since the text of a cause may differ at every try."""
    found = {}
    for problem in problems:
        fields = {"kind": problem.kind, "category": problem.run_category, "id": problem.task_id}
        found[tuple((name, value) for name, value in fields.items() if value)] = problem
    return found
