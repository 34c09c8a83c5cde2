"""Gives busy categories away to processors that have less to do."""

from collections.abc import Collection, Sequence
from math import inf

from queued.domain.batch import Lane
from queued.parsing.patterns import matches
from queued.processor.dispatch.cycle import Cycle
from queued.store.categories import lanes
from queued.store.processors.leases import ProcessorRow

_REVIEW_INTERVAL = 1.0
# How long a category that was given away is left for another processor to take.
_OFFER_SECONDS = 0.3
_MOST_DOUBLINGS = 5


class Rebalancer:
    """Offers a lane to the other processors by not taking it again for a moment."""

    def __init__(self) -> None:
        # The categories on offer, and until when on the monotonic clock.
        self.offered: dict[str, float] = {}
        self._next_review = 0.0
        self._surplus: set[Lane] = set()
        self._refusals = 0

    @property
    def next_at(self) -> float:
        return min(self.offered.values(), default=inf)

    def rebalance(self, cycle: Cycle) -> bool:
        """Offer the surplus lanes that are idle. Returns True if an earlier offer has run out."""
        session, now, owned = cycle.transaction.session, cycle.began, cycle.lanes
        peers, size = cycle.request.peers, sum(cycle.request.settings.pools.values())
        for lane in self._surplus.intersection(owned.releasable) if peers else ():
            self._surplus.remove(lane)
            self.offered[lane[0]] = now + _OFFER_SECONDS
        if lapsed := [name for name, until in self.offered.items() if until <= now]:
            self.offered = {name: until for name, until in self.offered.items() if until > now}
            # A peer that never takes an offer must not cost us a pause every second.
            was_taken = any(lanes.seats(session, name) for name in lapsed)
            self._refusals = 0 if was_taken else min(self._refusals + 1, _MOST_DOUBLINGS)
            self._next_review = now + _REVIEW_INTERVAL * 2**self._refusals
        if self._next_review <= now:
            self._next_review = now + _REVIEW_INTERVAL
            takers = [p for p in peers if p.workers and p.expires > cycle.transaction.now]
            in_use = owned.held - owned.reserved
            can_give = takers and size and len(in_use) > 1
            self._surplus = (
                surplus(in_use, size, takers, lanes.counts(session)) if can_give else set()
            )
        return bool(lapsed)


def surplus(
    held: Collection[Lane], size: int, peers: Sequence[ProcessorRow], counts: dict[int, int]
) -> set[Lane]:
    """Choose the lanes that peers have room for, and that leave them no busier than us.

    A processor's `size` is how many tasks it can run at once, in workers of every kind.
    """
    counts = dict(counts)
    chosen: set[Lane] = set()
    for lane in held:
        our_load = (len(held) - len(chosen) - 1) / size
        for peer in peers:
            their_load = (counts.get(peer.id, 0) + 1) / (peer.workers + peer.slots)
            serves = not peer.categories or any(matches(each, lane[0]) for each in peer.categories)
            if serves and their_load <= min(our_load, 1):
                counts[peer.id] = counts.get(peer.id, 0) + 1
                chosen.add(lane)
                break
    return chosen
