"""Giving busy categories away to processors that have less to do."""

from collections.abc import Sequence

from queued.model.batch import Lane
from queued.model.patterns import matches
from queued.store.coordination import lanes
from queued.store.coordination.processors import ProcessorInfo, ProcessorRow
from queued.store.session import Session

_REVIEW_INTERVAL = 1.0
# How long a category that was given away is left for its taker.
_OFFER_SECONDS = 0.3


class Rebalancer:
    def __init__(self, me: int, identity: ProcessorInfo) -> None:
        self._me = me
        self._workers = identity.workers
        self._next_review = 0.0
        self._surplus: set[Lane] = set()
        self._offered: dict[str, float] = {}
        self._refusals = 0

    @property
    def next_at(self) -> float | None:
        return min(self._offered.values(), default=None)

    def review(
        self, session: Session, now: float, held: set[Lane], peers: Sequence[ProcessorRow]
    ) -> bool:
        """True if an offer has run out, so that its category may be ours again."""
        lapsed = [name for name, until in self._offered.items() if until <= now]
        for name in lapsed:
            del self._offered[name]
            # A peer that is stopping, frozen or deaf must not cost us a pause every second.
            self._refusals = 0 if lanes.seats(session, name) else min(self._refusals + 1, 5)
            self._next_review = now + _REVIEW_INTERVAL * 2**self._refusals
        if self._next_review <= now:
            self._next_review = now + _REVIEW_INTERVAL
            takers = [peer for peer in peers if peer.workers and peer.expires > now]
            can_give = takers and self._workers and len(held) > 1
            self._surplus = self._choose(lanes.counts(session), held, takers) if can_give else set()
        return bool(lapsed)

    def gives_away(self, lane: Lane, now: float) -> bool:
        if lane not in self._surplus:
            return False
        self._surplus.remove(lane)
        self._offered[lane[0]] = now + _OFFER_SECONDS
        return True

    def is_offered(self, name: str) -> bool:
        return name in self._offered

    def _choose(
        self, counts: dict[int, int], held: set[Lane], peers: Sequence[ProcessorRow]
    ) -> set[Lane]:
        surplus: set[Lane] = set()
        for lane in held:
            ours = (len(held) - len(surplus) - 1) / self._workers
            for peer in peers:
                theirs = (counts.get(peer.id, 0) + 1) / peer.workers
                serves = not peer.categories or any(matches(p, lane[0]) for p in peer.categories)
                if serves and theirs <= min(ours, 1):
                    counts[peer.id] = counts.get(peer.id, 0) + 1
                    surplus.add(lane)
                    break
        return surplus
