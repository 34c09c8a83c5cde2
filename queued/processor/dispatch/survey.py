"""Lists the categories that have ready tasks, and moves their horizons on.

See `store/horizons.py`. A category has a ready task only if it has a *new* one, from the usual
horizon on, or if it is listed as having older ones. While the new tasks are few, one read of them
answers all of a cycle's questions, at a cost that does not depend on how many have finished.

The horizons hold only for the categories in which the processor may start tasks, so a backlog in
any others does not keep them from moving.
"""

from collections.abc import Sequence
from time import monotonic

from queued.domain.time_share import TimeShare
from queued.parsing.patterns import Span
from queued.store.backends.base import NamePage
from queued.store.categories import lanes
from queued.store.categories.lanes import NewReadyTask
from queued.store.horizons import NO_HORIZONS, Horizons, ReadyHorizons
from queued.store.session import Session

_INTERVAL, _SHARE, _LONGEST_PAUSE = 0.25, 0.02, 30.0
# With ready tasks in more categories than this, none is newly listed as having older ones.
_MOST_CATEGORIES = 500
# With more new tasks than this, one seek for each category of a page is the quicker way.
_MOST_NEW = 500


class Survey:
    """Knows where ready tasks can be. A cycle calls `begin` first, and `note_commit` last."""

    def __init__(self, horizons: Horizons) -> None:
        self._horizons = horizons
        self._spans: Sequence[Span] = []
        self._next_at = 0.0
        self._budget = TimeShare(_SHARE, 0, _LONGEST_PAUSE)
        self._earlier_writer = 0
        self._has_many_new = False
        # The new tasks, and how many writes the cycle's session had made when it read them.
        self._new: list[NewReadyTask] = []
        self._read_after: int | None = None
        # It counts only after the commit, since a rollback can make older tasks ready again.
        self._next_usual = 0

    def restrict_to(self, spans: Sequence[Span]) -> bool:
        """Track only these ranges of names. If they differ, forget the horizons and return True."""
        if spans == self._spans:
            return False
        self._spans, self._horizons.ready = spans, NO_HORIZONS
        self._read_after, self._next_usual = None, 0
        return True

    def begin(self, session: Session) -> None:
        """Begin a cycle, which has not changed any task yet."""
        self._read_after, self._next_usual = None, 0
        began = monotonic()
        if began >= max(self._next_at, self._budget.resumes_at):
            self._next_at, self._has_many_new = began + _INTERVAL, False
            self._list_older(session)
            self._budget.charge(monotonic() - began, began)

    def note_commit(self) -> None:
        ready = self._horizons.ready
        self._horizons.ready = ready._replace(usual=max(ready.usual, self._next_usual))

    def categories(self, session: Session, page: NamePage) -> list[tuple[str, str | None]]:
        """List a page of the categories that have ready tasks, or have had some for long."""
        ready = self._horizons.ready
        new = self._new_tasks(session)
        if new is None:
            return lanes.ready_categories(session, page, ready)
        wanted = {*ready.older, *(task.run_category for task in new if task.id <= page.newest)}
        names = sorted(name for name in wanted if page.low <= name < page.high)[: page.most]
        models: dict[str, str] = {}
        if page.with_models:
            older = [name for name in names if name in ready.older]
            firsts = session.backend.read_ready(session, older, 1, ready) if older else []
            models = {task.run_category: task.model for task in reversed(new)}
            models |= {task.run_category: task.model for task in firsts}
        return [(name, models.get(name)) for name in names]

    def _new_tasks(self, session: Session) -> list[NewReadyTask] | None:
        """Return the new tasks, or None if they are many or the database has no horizons."""
        oldest_writer = self._horizons.oldest_writer
        if oldest_writer and not self._has_many_new and self._read_after != session.writes:
            self._new = lanes.ready_since(session, self._horizons.ready.usual, _MOST_NEW)
            self._read_after = session.writes
            self._has_many_new = len(self._new) == _MOST_NEW
            self._next_usual = min([oldest_writer, *(task.writer for task in self._new)])
        return self._new if oldest_writer and not self._has_many_new else None

    def _list_older(self, session: Session) -> None:
        """List the categories whose tasks were there the last time, and move past those tasks."""
        horizons, ready = self._horizons, self._horizons.ready
        usual = max(ready.usual, min(self._earlier_writer, horizons.oldest_writer))
        self._earlier_writer = horizons.oldest_writer
        if usual == ready.usual and not ready.older:
            return
        names: list[str] = []
        for low, high in self._spans:
            page = NamePage(low, high, _MOST_CATEGORIES - len(names))
            names += (name for name, _ in self.categories(session, page))
            if len(names) == _MOST_CATEGORIES:
                return
        older = session.backend.oldest_writers(session, names, ready, usual) if names else {}
        horizons.ready = ReadyHorizons(usual, older)
