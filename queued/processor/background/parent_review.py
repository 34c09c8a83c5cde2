"""Keeps looking for parents whose last child was deleted or finished by SQL."""

import random
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from queued.domain.rules import Rules
from queued.errors import Conflict, Refused
from queued.processor.reporting.outcome_log import log_changes
from queued.store.database import Database
from queued.store.session import Session
from queued.store.tasks import lifecycle, stuck_parents
from queued.store.transaction import Transaction

IDS_PER_STEP = 20_000
_HIGHEST_ID = 2**63 - 1
# It rests 100 times as long as it has read, so that it takes 1% of one connection.
_REST_PER_SECOND_SPENT = 100
_LONGEST_REST = 60.0
_REST_BETWEEN_PASSES = 5.0


class ParentReview:
    """Goes through the table from the newest task down, again and again."""

    def __init__(
        self, database: Database, rules: Callable[[], Rules], wake: Callable[[], None], log: Any
    ) -> None:
        self._database = database
        self._rules = rules
        self._wake = wake
        self._log = log
        self._next_id = _HIGHEST_ID
        self._refused: set[int] = set()
        self.has_looked = False

    def step(self) -> float:
        """Review the next range of ids, and return the time until the next step."""
        try:
            spent = self._review_range()
            if not self.has_looked and self._next_id != _HIGHEST_ID:
                # Processors that cron starts may never get further, so each tries another range.
                self._next_id = random.randint(0, max(self._next_id, 0))
                spent += self._review_range()
        finally:
            self.has_looked = True
        rest = min(spent * _REST_PER_SECOND_SPENT, _LONGEST_REST)
        return max(rest, _REST_BETWEEN_PASSES) if self._next_id == _HIGHEST_ID else rest

    def _review_range(self) -> float:
        """Move on the stuck parents of one range, and return how long it took to find them."""
        with self._database.session() as session:
            began = monotonic()
            high = stuck_parents.last_id(session, self._next_id) or 0
            low = high - IDS_PER_STEP + 1
            stuck = stuck_parents.find(session, low, high)
            spent = monotonic() - began
        for parent_id in stuck:
            self._move_on(parent_id)
        self._next_id = low - 1 if low > 1 else _HIGHEST_ID
        return spent

    def _move_on(self, parent_id: int) -> None:
        try:
            changes = self._database.write(partial(self._store, parent_id))
        except (Conflict, Refused) as error:
            if parent_id not in self._refused:
                self._refused.add(parent_id)
                self._log.warning("parent cannot move on", id=parent_id, reason=str(error))
            return
        if changes is not None:
            self._log.warning("parent's last child was ended by SQL", id=parent_id)
            log_changes(self._log, changes)
            self._wake()

    def _store(self, parent_id: int, session: Session) -> lifecycle.StatusChanges | None:
        database = self._database
        database.notify(session)
        transaction = Transaction(session, database.backend, self._rules(), session.now())
        return stuck_parents.move_on(transaction, parent_id)
