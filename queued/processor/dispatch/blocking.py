"""Keeps the stored blocks in step with what the gates say, and ends them when it is time."""

from collections.abc import Collection, Mapping, Set
from itertools import islice
from math import inf
from time import monotonic

from queued.domain.limit import PROMISE_SECONDS
from queued.domain.rules import Rules
from queued.domain.waiting import Block
from queued.processor.dispatch.contention import LOCKED_RETRY
from queued.processor.dispatch.cycle import Cycle
from queued.store.categories import allowances, blocks
from queued.store.categories.blocks import StoredBlock

# The longest pause between two reviews of all blocks, and the pause between two pages.
_REVIEW_INTERVAL = 2.0
_PAGE_INTERVAL = 0.2
_POLLS_BETWEEN_DELETES = 5
_NO_PARKING_SECONDS = 60.0


class BlockKeeper:
    """Names the blocked categories that are worth a look, and stores what each look has found.

    A cycle calls `begin`, and calls `end` last of all, since blocks come last in the lock order.
    """

    def __init__(self) -> None:
        # When it next has something to do, on the monotonic clock.
        self.next_at = inf
        # Its first review under the present rules is not over, so the queue may only seem empty.
        self.is_reviewing = False
        # The categories that an allowance has promised room, and those whose block has run out.
        self.called: dict[str, None] = {}
        self._due: list[str] = []
        self._rules: Rules | None = None
        self._cursor = ""
        self._review_at = self._delete_at = self._park_from = 0.0

    def note_rollback(self) -> None:
        """Begin the review again, since what it has released may not have been stored."""
        if self.is_reviewing:
            self._rules = None

    def stop_parking(self) -> None:
        """Park nothing for a while. Parking only saves time, so it must not be what is refused."""
        self._park_from = monotonic() + _NO_PARKING_SECONDS

    def begin(self, cycle: Cycle, count: int) -> list[str]:
        """Return up to `count` categories that have a promise, and as many that are due."""
        session, now = cycle.transaction.session, cycle.transaction.now
        self._due, next_due = [], cycle.snapshot.next_unblocking
        if next_due is not None and next_due <= now:
            self._due, next_due = blocks.due(session, now)
        self.next_at = cycle.monotonic(now if len(self._due) == blocks.PAGE else next_due)
        called = list(islice(self.called, count))
        for name in called:
            del self.called[name]
        return called + self._due[:count]

    def end(
        self,
        cycle: Cycle,
        looked_at: Set[str],
        blocked: Mapping[str, Block],
        called: Collection[str],
    ) -> set[str]:
        """Store the blocks, and release the other categories that were looked at or are due.

        It returns the blocked categories that the search will meet again, as they are not parked.
        """
        session, now = cycle.transaction.session, cycle.transaction.now
        before = blocks.stored(session, looked_at) if cycle.snapshot.blocked else {}
        after = {name: _updated(before.get(name), blocked[name], now) for name in blocked}
        changed = {name: each for name, each in after.items() if each != before.get(name)}
        blocks.write(session, cycle.transaction.rules, changed)
        parked = blocks.park(session, blocked) if self._park_from <= cycle.began else set()
        ended = {*before, *self._due, *self._review(cycle)}
        ended -= {*blocked, *called, *cycle.stalled.categories}
        cycle.released = {*ended, *called}
        if cycle.released:
            blocks.release(session, ended, called, now + PROMISE_SECONDS)
        self.called = dict.fromkeys(islice((*called, *self.called), blocks.PAGE))
        for block, _ in after.values():
            at = cycle.monotonic(block.until)
            self.next_at = min(self.next_at, at if at > cycle.began else cycle.began + LOCKED_RETRY)
        self._delete_idle_allowances(cycle)
        return blocked.keys() - parked

    def _review(self, cycle: Cycle) -> set[str]:
        """Find one page of the categories whose block was lifted with SQL, or by new rules.

        With nothing running, the first review takes no pauses, so that a short run completes it.
        """
        rules = cycle.transaction.rules
        if rules is not self._rules:
            self._rules = rules
            self._cursor = ""
            self._review_at = self._delete_at = 0.0
            self.is_reviewing = True
        if not (cycle.snapshot.blocked or cycle.snapshot.parked):
            self.is_reviewing = False
            return set()
        stale: set[str] = set()
        if self._review_at <= cycle.began or (self.is_reviewing and not cycle.lanes.busy):
            session, now = cycle.transaction.session, cycle.transaction.now
            # Only the first review looks at rules, so processors that differ do not fight.
            new_rules = rules if self.is_reviewing else None
            stale, self._cursor = blocks.review(session, self._cursor, now, new_rules)
            interval = min(_REVIEW_INTERVAL, cycle.request.settings.processor.poll_interval)
            self._review_at = cycle.began + (_PAGE_INTERVAL if self._cursor else interval)
            self.is_reviewing &= bool(self._cursor)
        self.next_at = min(self.next_at, self._review_at)
        return stale

    def _delete_idle_allowances(self, cycle: Cycle) -> None:
        if self._delete_at > cycle.began:
            return
        transaction, poll_interval = (
            cycle.transaction,
            cycle.request.settings.processor.poll_interval,
        )
        if not allowances.delete_idle(transaction.session, transaction.now):
            has_limits = transaction.rules.has_limits
            self._delete_at = (
                cycle.began + _POLLS_BETWEEN_DELETES * poll_interval if has_limits else inf
            )


def _updated(before: StoredBlock | None, block: Block, now: float) -> StoredBlock:
    """Return a block as it is to be stored. A category keeps its place in its line.

    The allowance's own row says when a line moves, so there `until` is left for a promise.
    """
    if block.allowance:
        block = block._replace(until=None)
    is_same_line = before and block.allowance and block.allowance == before.block.allowance
    if before and (is_same_line or block == before.block):
        return StoredBlock(block, before.since)
    return StoredBlock(block, now)
