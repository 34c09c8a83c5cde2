"""Choosing the lanes whose turn it is, and letting go of the rest."""

from collections.abc import Container
from dataclasses import dataclass, field
from itertools import chain, islice
from math import ceil

from queued.model.batch import Batch, Lane
from queued.model.execution import TaskRow
from queued.processor.dispatch.batching import BatchBuilder
from queued.processor.dispatch.candidates import CandidateReader, Candidates
from queued.processor.dispatch.categories import CategoryCursor, CategoryFilter
from queued.processor.dispatch.messages import CycleRequest
from queued.processor.dispatch.owned_lanes import OwnedLanes
from queued.processor.dispatch.pace import Pace
from queued.processor.dispatch.rate_limiter import RateLimiter
from queued.processor.dispatch.reach import Reach
from queued.processor.dispatch.rebalancer import Rebalancer
from queued.store.coordination import blocking, lanes
from queued.store.coordination.processors import ProcessorInfo, QueueSnapshot
from queued.store.tasks.lifecycle import Transaction

Seats = dict[str, list[Lane]]

_SEARCHES_PER_TURN = 4
_BUSY_IN_THE_WAY = 16


@dataclass
class Plan:
    """One turn's choices, as they are made."""

    changes: Transaction
    glance: QueueSnapshot
    demand: CycleRequest
    holdings: OwnedLanes
    reader: CandidateReader
    batches: list[Batch] = field(default_factory=list)
    # Categories that were read and have nothing that can start.
    spent: set[str] = field(default_factory=set)
    # A lane was let go that may still have work.
    left_work: bool = False
    disturbed: bool = False


class Planner:
    def __init__(self, me: int, identity: ProcessorInfo, locked: Container[str]) -> None:
        self.scan = CategoryCursor()
        self.gate = CategoryFilter(identity.categories)
        self.pace = Pace()
        self.throttle = RateLimiter()
        self.spread = Rebalancer(me, identity)
        # Categories whose first task someone else has locked, until it is time to try again.
        self._locked = locked
        self._me = me
        self._reach = Reach(self.pace)

    def choose(self, plan: Plan) -> None:
        session, now, holdings = plan.changes.session, plan.glance.now, plan.holdings
        prefixes = blocking.paused_prefixes(session) if plan.glance.paused else []
        if self.gate.refresh(plan.changes.rules, prefixes, now):
            self.scan.wake()
        if peers := plan.demand.peers:
            for lane, in_tree in holdings.idle.items():
                plan.left_work |= not in_tree and self.spread.gives_away(lane, now)
        if self.spread.review(session, now, holdings.busy | holdings.idle.keys(), peers):
            self.scan.wake()
        if plan.demand.slots and plan.demand.budget != 0:
            self._pack(plan, *self._gather(plan))

    def let_go(self, plan: Plan) -> None:
        """After all other work on lanes: whoever wants one of these waits for the commit."""
        changes, holdings = plan.changes, plan.holdings
        loose, holdings.idle = holdings.idle, {}
        in_trees = [name for (name, _), in_tree in loose.items() if in_tree]
        if in_trees := [name for name in in_trees if name not in plan.spent]:
            heads = changes.backend.read_ready(changes.session, in_trees, 1, lock=False)
            going_on = {head.run_category for head in heads if head.place or head.step}
            holdings.pinned |= {lane for lane in loose if loose[lane] and lane[0] in going_on}
            self.scan.wake()
        kept = {
            lane
            for lane in holdings.pinned
            if not plan.demand.closing and lane[0] not in plan.spent and self.gate.admits(lane[0])
        }
        released = (holdings.pinned | loose.keys()) - kept
        holdings.pinned = kept
        lanes.release(changes.session, self._me, released)
        for name in {name for name, _ in released} - plan.spent:
            plan.left_work = True
            if name in self._reach.deep:
                self.scan.remember(name)
            else:
                self.scan.wake()
        self._reach.deep.difference_update(name for name, _ in released)

    def _gather(self, plan: Plan) -> tuple[Seats, list[str]]:
        """The lanes to read, in order of turn, and the categories that the scan found."""
        session, holdings, rules = plan.changes.session, plan.holdings, plan.changes.rules
        want = plan.demand.slots * self._reach.width
        waited = self.throttle.due(plan.glance.now, want)
        plan.spent.update(waited)

        def is_busy(name: str) -> bool:
            if name in self._locked or self.throttle.was_just_refused(name, plan.glance.now):
                return True
            return (name, 0) in holdings.busy and rules.category(name).concurrency == 1

        # It ends as soon as it holds a lane: two that each took lanes twice could deadlock.
        for _ in range(_SEARCHES_PER_TURN):
            spare = min(len(holdings.busy), _BUSY_IN_THE_WAY)
            # At least one, so that a long line for a limit does not stop the round.
            found = self.scan.next(session, self.gate, max(1, want - len(waited)), is_busy, spare)
            ours = (name for name, _ in chain(holdings.idle, holdings.pinned))
            filling = islice(ours, max(0, want - len(found) - len(waited)))
            names = [
                name
                for name in dict.fromkeys(chain(waited, found, filling))
                if self.gate.admits(name) and not self.spread.is_offered(name)
            ]
            if names and plan.glance.paused:
                plan.spent.update(names)
                names = plan.reader.unpaused(names)
                plan.spent.difference_update(names)
            if (seats := self._seat(plan, names)) or self.scan.resting:
                break
            want = min(want * 4, plan.demand.setup.batch_size * plan.demand.slots)
            waited = []
        return seats, found

    def _seat(self, plan: Plan, names: list[str]) -> Seats:
        session, holdings, rules = plan.changes.session, plan.holdings, plan.changes.rules
        wanted: Seats = {}
        # A second seat only for a worker that no other category wants.
        extra = max(0, plan.demand.slots - len(names))
        for name in names:
            if (concurrency := rules.category(name).concurrency) == 1:
                wanted[name] = [] if (name, 0) in holdings.busy else [(name, 0)]
                continue
            taken = lanes.seats(session, name)
            ours = ((name, seat) for seat in taken if holdings.is_free((name, seat)))
            free = ((name, seat) for seat in range(concurrency) if seat not in taken)
            usable = (lane for lane in chain(ours, free) if lane[1] < concurrency)
            wanted[name] = list(islice(usable, 1 + extra))
            extra -= max(0, len(wanted[name]) - 1)
        new = [lane for each in wanted.values() for lane in each if not holdings.is_free(lane)]
        holdings.idle |= dict.fromkeys(lanes.take(session, self._me, new), False)
        return {
            name: held
            for name, each in wanted.items()
            if (held := [lane for lane in each if holdings.is_free(lane)])
        }

    def _pack(self, plan: Plan, seats: Seats, found: list[str]) -> None:
        changes, demand = plan.changes, plan.demand
        session, rules, batch_size = changes.session, changes.rules, demand.setup.batch_size
        depths = self._reach.depths(seats, demand.slots, batch_size)
        lines = plan.reader.read(seats, depths) if seats else {}
        self._reach.saw(lines.values())
        self.throttle.open(session, rules, changes.now, self._limits(plan, lines))
        packer = BatchBuilder(
            changes, self.pace, self.throttle, demand.slots, batch_size, demand.budget
        )
        unserved = []
        for name, held in seats.items():
            line = lines.get(name, [])
            taken = _share_out(packer, plan.holdings, held, line)
            if taken is not None:
                self._reach.learn(name, depths[name], line, taken)
            if taken is None:
                unserved.append(name)
                plan.spent.discard(name)
            elif taken == 0:
                plan.spent.add(name)
            elif rules.category(name).concurrency > 1:
                self.scan.wake()  # It may have work for more seats.
        self.throttle.close(session, rules, changes.now, {*seats, *plan.spent} - {*unserved})
        plan.batches, plan.disturbed = packer.batches, packer.disturbed
        self._adjust(plan, packer, unserved, found)

    def _adjust(
        self, plan: Plan, packer: BatchBuilder, unserved: list[str], found: list[str]
    ) -> None:
        if unserved:
            self._reach.width = max(1, ceil(sum(map(len, plan.batches)) / plan.demand.slots))
            if missed := next(filter(set(found).__contains__, unserved), None):
                self.scan.rewind(missed)
        elif packer.has_room and not self.scan.resting:
            self._reach.width = min(self._reach.width * 2, plan.demand.setup.batch_size)

    def _limits(self, plan: Plan, lines: Candidates) -> set[str]:
        rules = plan.changes.rules
        if not rules.limits:
            return set()
        pairs = {(head.model, name) for name, line in lines.items() for head in line}
        named = {rules.policy(model, rules.category(name)).limit for model, name in pairs}
        return {limit for limit in rules.limits if limit in named}


def _share_out(
    packer: BatchBuilder, holdings: OwnedLanes, held: list[Lane], line: list[TaskRow]
) -> int | None:
    """How many of a category's tasks its seats took. None if there was no room for any."""
    count = 0
    for index, lane in enumerate(held):
        portion = line[count : count + ceil((len(line) - count) / (len(held) - index))]
        if not (taken := packer.add(lane, portion) if portion else 0):
            return count or taken
        holdings.occupy(lane)
        count += taken
    return count
