"""Gives busy categories away to processors that have less to do."""

from collections.abc import Collection, Sequence
from math import inf

from queued.domain.batch import Lane
from queued.parsing.patterns import matches
from queued.processor.dispatch.cycle import Cycle
from queued.store.categories import lanes
from queued.store.processors.leases import ProcessorRow

_REVIEW_INTERVAL = 1.0
# How long a category that was given away is left for another processor to take. Each refusal
# adds as much again, since a peer may need longer to search many categories.
_OFFER_SECONDS = 0.3
_MOST_DOUBLINGS = 5
# A wake-up whose sender ends in this announces an offer. A paused search would miss that.
OFFER_SUFFIX = ":offer"


class Rebalancer:
    """Offers a lane to the other processors by not taking it again for a moment."""

    def __init__(self) -> None:
        # The categories on offer, and until when on the monotonic clock.
        self.offered: dict[str, float] = {}
        self._next_review = 0.0
        self._surplus: set[Lane] = set()
        self._refusals = 0
        # One review's lanes are offered over several cycles, and count as one refusal at most.
        self._awaits_answer = False
        # Whether the latest cycle has made an offer.
        self.has_offered = False

    @property
    def next_at(self) -> float:
        return min(self.offered.values(), default=inf)

    def rebalance(self, cycle: Cycle) -> list[str]:
        """Offer the surplus lanes that are idle, and return the categories whose offer is over."""
        session, now, owned = cycle.transaction.session, cycle.began, cycle.lanes
        peers, size = cycle.request.peers, sum(cycle.request.settings.pools.values())
        given = self._surplus.intersection(owned.releasable if peers else ())
        self._surplus -= given
        seconds = _OFFER_SECONDS * (1 + self._refusals)
        self.offered |= {name: now + seconds for name, _ in given}
        self.has_offered = bool(given)
        if lapsed := [name for name, until in self.offered.items() if until <= now]:
            self.offered = {name: until for name, until in self.offered.items() if until > now}
            # A peer that never takes an offer must not cost us a pause every second.
            if any(lanes.seats(session, name) for name in lapsed):
                self._refusals = 0
            elif self._awaits_answer:
                self._refusals = min(self._refusals + 1, _MOST_DOUBLINGS)
            self._awaits_answer = False
            self._next_review = now + _REVIEW_INTERVAL * 2**self._refusals
        if self._next_review <= now:
            self._next_review = now + _REVIEW_INTERVAL
            self._awaits_answer = True
            takers = [p for p in peers if p.workers and p.expires > cycle.transaction.now]
            in_use = owned.held - owned.reserved
            can_give = takers and size and len(in_use) > 1
            self._surplus = (
                surplus(in_use, size, takers, lanes.counts(session)) if can_give else set()
            )
        return lapsed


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
