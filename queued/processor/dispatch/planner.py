"""Chooses the categories whose turn it is, and the tasks to start in them."""

from collections.abc import Iterable
from functools import partial
from itertools import chain, islice
from math import inf
from typing import NamedTuple

from queued.model.batch import LaneResult
from queued.model.rules import Rules
from queued.processor.dispatch import candidates
from queued.processor.dispatch.batching import BatchBuilder, BatchSizer, Packed
from queued.processor.dispatch.candidates import Candidates
from queued.processor.dispatch.categories import CategoryCursor, CategoryFilter
from queued.processor.dispatch.contention import LOCKED_RETRY, LockContention
from queued.processor.dispatch.messages import CycleRequest
from queued.processor.dispatch.owned_lanes import OwnedLanes, Seats
from queued.processor.dispatch.rate_limiter import RateLimiter
from queued.processor.dispatch.rebalancer import Rebalancer
from queued.store.coordination import blocking, lanes
from queued.store.coordination.processors import QueueSnapshot
from queued.store.tasks import claiming
from queued.store.tasks.claiming import Chosen
from queued.store.transaction import Transaction

_SEARCHES_PER_CYCLE = 4

_NOTHING = Packed([], [], set(), False, False, False)


class Plan(NamedTuple):
    """Holds the tasks to claim, and says what the search for work needs next."""

    chosen: list[Chosen]
    # A lane was released that may still have work, so other processors should look.
    released_work: bool
    # See CycleResult for these two.
    searching: bool
    throttled: bool
    # When to plan again without a wake-up, on the database's clock.
    next_at: float


class _Acquired(NamedTuple):
    """Holds the lanes to read, in order of turn."""

    seats: Seats
    # The categories that turned out to be paused, and the waiters for a limit that got no lane.
    passed: set[str]


class Planner:
    """Decides what starts next. It keeps what the search has learnt from one cycle to the next."""

    def __init__(self, contention: LockContention) -> None:
        self._contention = contention
        self._filter = CategoryFilter()
        self._cursor = CategoryCursor(self._filter)
        self._sizer = BatchSizer()
        self._limiter = RateLimiter()
        self._rebalancer = Rebalancer()

    def search_again(self) -> None:
        """Note that any category may have new work."""
        self._cursor.wake()

    def learn(self, results: Iterable[LaneResult], rules: Rules) -> None:
        self._sizer.learn_durations(results, rules.services)

    def plan(
        self,
        transaction: Transaction,
        snapshot: QueueSnapshot,
        request: CycleRequest,
        owned: OwnedLanes,
    ) -> Plan:
        """Take lanes, choose the tasks to start in them, and release the lanes that got none."""
        self._refresh(transaction, snapshot, request, owned)
        packed, passed = _NOTHING, set[str]()
        if request.capacity:
            seats, passed = self._acquire(transaction, snapshot, request, owned)
            packed = self._choose(transaction, snapshot, request, seats, passed)
        for batch in packed.chosen:
            for lane, _ in batch:
                owned.occupy(lane)
        without_work = packed.exhausted | passed

        def may_keep(name: str) -> bool:
            return not request.closing and name not in without_work and self._filter.admits(name)

        released_work = bool(owned.release_idle(transaction, may_keep) - without_work)
        if released_work or owned.idle or packed.needs_retry:
            self._cursor.wake()
        return self._conclude(transaction.now, packed, released_work)

    def _refresh(
        self,
        transaction: Transaction,
        snapshot: QueueSnapshot,
        request: CycleRequest,
        owned: OwnedLanes,
    ) -> None:
        """Bring up to date which categories may be served, and search again if more may."""
        settings, now = request.settings, transaction.now
        prefixes = blocking.paused_prefixes(transaction.session) if snapshot.paused else []
        if self._filter.refresh(settings.categories, settings.rules, prefixes, now):
            self._cursor.wake()
        if self._rebalancer.rebalance(
            transaction, owned, settings.processor.workers, request.peers
        ):
            self._cursor.wake()
        if self._contention.retry_at <= now:
            self._contention.locked.clear()
            self._cursor.wake()

    def _acquire(
        self,
        transaction: Transaction,
        snapshot: QueueSnapshot,
        request: CycleRequest,
        owned: OwnedLanes,
    ) -> _Acquired:
        """Take the lanes of the next categories.

        First come those that waited for a rate limit, then those that the cursor finds, and then,
        if there is still room, those whose tasks have just ended.
        """
        rules, now = transaction.rules, transaction.now
        read_names = partial(lanes.ready_categories, transaction.session)

        def skip(name: str) -> bool:
            if name in self._contention.locked or self._limiter.was_just_refused(name, now):
                return True
            return (name, 0) in owned.busy and rules.category(name).concurrency == 1

        wanted = request.capacity * self._sizer.lanes_per_batch
        waited = self._limiter.due(rules, now, wanted)
        passed = set(waited)
        # Stop after the first attempt that acquires a lane. Lanes are locked in sorted order
        # within one statement only, so a second statement could deadlock with a peer.
        for _ in range(_SEARCHES_PER_CYCLE):
            # At least one, so that many waiters for a limit do not stop the round.
            found = self._cursor.take(read_names, max(1, wanted - len(waited)), skip)
            ours = islice(
                (name for name, _ in owned.idle), max(0, wanted - len(found) - len(waited))
            )
            names = [
                name
                for name in dict.fromkeys(chain(waited, found, ours))
                if self._filter.admits(name) and name not in self._rebalancer.offered
            ]
            if names and snapshot.paused:
                paused = candidates.paused_by_name(transaction, names)
                passed |= paused
                names = [name for name in names if name not in paused]
            seats = owned.acquire(transaction, names, request.capacity)
            if seats or self._cursor.is_resting:
                break
            wanted = min(wanted * 4, request.settings.processor.batch_size * request.capacity)
            waited = []
        return _Acquired(seats, passed.difference(seats))

    def _choose(
        self,
        transaction: Transaction,
        snapshot: QueueSnapshot,
        request: CycleRequest,
        seats: Seats,
        passed: set[str],
    ) -> Packed:
        """Read the first tasks of the lanes, and pack them into batches within the rate limits."""
        rules, capacity = transaction.rules, request.capacity
        batch_size = request.settings.processor.batch_size
        depth = self._sizer.rows_to_read(len(seats) or 1, capacity, batch_size)
        ready = self._read(transaction, snapshot, request, seats, depth) if seats else {}
        allowances = self._limiter.lock(transaction, _limits_of(rules, ready))
        packed = BatchBuilder(
            rules=rules,
            now=transaction.now,
            sizer=self._sizer,
            capacity=capacity,
            batch_size=batch_size,
            budget=capacity * batch_size if request.max_tasks is None else request.max_tasks,
            allow_start=allowances.take,
            prepare=partial(claiming.prepare, transaction),
        ).pack(seats, ready, depth)
        self._limiter.settle(
            transaction, allowances, passed.union(seats).difference(packed.unserved)
        )
        self._sizer.learn_shape(packed, capacity, batch_size, more=not self._cursor.is_resting)
        self._cursor.put_back(packed.unserved)
        if any(rules.category(lane[0]).concurrency > 1 for b in packed.chosen for lane, _ in b):
            self._cursor.wake()  # That category may have work for more seats.
        return packed

    def _read(
        self,
        transaction: Transaction,
        snapshot: QueueSnapshot,
        request: CycleRequest,
        seats: Seats,
        depth: int,
    ) -> Candidates:
        ready = candidates.read_candidates(
            transaction, seats, depth, request.settings.name, any_parked=bool(snapshot.parked)
        )
        if not self._contention.skip_locked:
            return ready
        unlocked = candidates.up_to_first_locked(transaction, ready)
        if unlocked.met_lock:
            self._contention.note_locked(unlocked.locked, transaction.now)
        return unlocked.candidates

    def _conclude(self, now: float, packed: Packed, released_work: bool) -> Plan:
        reopens = self._limiter.next_at
        offer_ends = self._rebalancer.next_at
        has_reopened = reopens is not None and reopens <= now
        # A task that needs a retry may be locked by someone else. Then hurrying would not help.
        is_stuck = packed.needs_retry and self._contention.skip_locked
        instants = [
            None if has_reopened else reopens,
            offer_ends,
            self._filter.opens_at,
            self._contention.retry_at,
            now + (LOCKED_RETRY if is_stuck else 0) if packed.needs_retry else inf,
        ]
        is_searching = has_reopened or not self._cursor.is_resting
        return Plan(
            chosen=packed.chosen,
            released_work=released_work,
            searching=is_searching and not (is_stuck and not packed.chosen),
            throttled=reopens is not None or offer_ends is not None,
            next_at=min(instant for instant in instants if instant is not None),
        )


def _limits_of(rules: Rules, ready: Candidates) -> set[str]:
    """Return the rate limits that apply to any of the candidates."""
    if not rules.limits:
        return set()
    pairs = {(row.model, name) for name, rows in ready.items() for row in rows}
    named = {rules.policy(model, rules.category(name)).limit for model, name in pairs}
    return {limit for limit in rules.limits if limit in named}
