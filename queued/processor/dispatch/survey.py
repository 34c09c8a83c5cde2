"""Moves the horizons of the ready tasks on. See `store/horizons.py`."""

from time import monotonic

from queued.domain.time_share import TimeShare
from queued.parsing.patterns import END
from queued.store.backends.base import NamePage
from queued.store.horizons import Horizons, ReadyHorizons
from queued.store.session import Session

_INTERVAL, _SHARE, _LONGEST_PAUSE = 1.0, 0.02, 30.0
# With ready tasks in more categories than this, the horizons stay where they are.
_MOST_CATEGORIES = 500


class Survey:
    """Finds the categories whose ready tasks were there at the previous survey."""

    def __init__(self) -> None:
        self._next_at = 0.0
        self._budget = TimeShare(_SHARE, 0, _LONGEST_PAUSE)
        self._earlier_writer = 0

    def take_if_due(self, session: Session, horizons: Horizons) -> None:
        """Survey all categories. Call it before the cycle changes any task, which it could undo."""
        began = monotonic()
        if began < max(self._next_at, self._budget.resumes_at):
            return
        # The horizon stays one survey behind, so that few categories have older tasks.
        usual = min(self._earlier_writer, horizons.oldest_writer)
        self._earlier_writer, self._next_at = horizons.oldest_writer, began + _INTERVAL
        if usual <= horizons.ready.usual:
            return
        backend, page = session.backend, NamePage("", END, _MOST_CATEGORIES)
        names = [name for name, _ in backend.ready_categories(session, page, horizons.ready)]
        if len(names) < _MOST_CATEGORIES:
            older = backend.oldest_writers(session, names, horizons.ready, usual) if names else {}
            horizons.ready = ReadyHorizons(usual, older)
        self._budget.charge(monotonic() - began, began)
