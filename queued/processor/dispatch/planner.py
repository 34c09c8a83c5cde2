"""Chooses the categories whose turn it is, and the tasks to start in them."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from enum import IntEnum, auto
from functools import partial
from itertools import chain
from typing import NamedTuple

from queued.domain.batch import LaneResult
from queued.domain.rules import Rules
from queued.processor.dispatch import candidates
from queued.processor.dispatch.batching import BatchBuilder, BatchSizer, Packed
from queued.processor.dispatch.candidates import Candidates
from queued.processor.dispatch.categories import CategoryFilter
from queued.processor.dispatch.contention import LOCKED_RETRY, LockContention
from queued.processor.dispatch.messages import CycleRequest
from queued.processor.dispatch.owned_lanes import OwnedLanes, Seats
from queued.processor.dispatch.rate_limiter import RateLimiter
from queued.processor.dispatch.read_ahead import ReadAhead, categories_going_on
from queued.processor.dispatch.rebalancer import Rebalancer
from queued.processor.dispatch.reordering import Reorderings
from queued.processor.dispatch.search import CategorySearch, Scan
from queued.processor.dispatch.unknown_services import UnknownServices
from queued.store.categories import blocking, lanes
from queued.store.processors.leases import QueueSnapshot
from queued.store.session import Session
from queued.store.tasks import claiming
from queued.store.tasks.claiming import Chosen
from queued.store.transaction import Transaction

_SEARCHES_PER_CYCLE = 4


class Kind(IntEnum):
    """Lists the kinds of worker. Each has its own capacity, and so its own search.

    It is the key of a lookup for each lane, and a plain Enum is hashed in Python.
    """

    ORDINARY = auto()
    SHARED = auto()


_ORDINARY, _SHARED = Kind


class Plan(NamedTuple):
    """Holds the tasks to claim, and says what the search for work needs next."""

    batches: list[Chosen]
    shared: Chosen
    # A lane was released that may still have work, so other processors should look.
    released_work: bool
    # See CycleResult for these four.
    searching: bool
    starved: bool
    wants_slots: bool
    throttled: bool
    # When to plan again without a wake-up, on the database's clock.
    next_at: float


class Cycle(NamedTuple):
    """Holds what the planner is given for one cycle."""

    transaction: Transaction
    snapshot: QueueSnapshot
    request: CycleRequest
    owned: OwnedLanes
    # The ready tasks of the categories that were read ahead.
    known: Candidates
    # The results that this cycle has stored.
    results: Collection[LaneResult]
    # The tasks that it has promoted or woken.
    made_ready: Collection[int]


class _Acquired(NamedTuple):
    """Holds the lanes to read, in order of turn."""

    seats: Seats
    # Those of the categories whose first task is expected to be shared.
    shared: Set[str]
    # The categories that turned out to be paused, and the waiters for a limit that got no lane.
    passed: Set[str]
    # The waiters for a limit that come before the categories whose turn it is.
    leading: Set[str]


class Planner:
    """Decides what starts next. It keeps what the search has learnt from one cycle to the next."""

    def __init__(self, contention: LockContention) -> None:
        self._contention = contention
        self._unknown = UnknownServices()
        self._filter = CategoryFilter()
        self._rules = Rules()
        self._searches: dict[Kind, CategorySearch] = {}
        # Categories that wait in one search although their model belongs to the other.
        self._moved: dict[str, Kind] = {}
        self._sizer = BatchSizer()
        self._limiter = RateLimiter()
        # Whether the waiters for limits have just had all capacity, so that the search goes first.
        self._search_goes_first = False
        self._reorderings = Reorderings(self._limiter.waiters)
        self._rebalancer = Rebalancer()
        # Whether a lane that is freed will probably go on, because no other category waits.
        self._may_read_ahead = False

    def search_again(self) -> None:
        """Note that any category may have new work."""
        for search in self._searches.values():
            search.wake()

    def note_rollback(self) -> None:
        """Note that the latest plan may not have been committed."""
        self._limiter.note_rollback()
        self.search_again()

    def learn(self, results: Iterable[LaneResult], rules: Rules) -> None:
        self._sizer.learn_durations(results, rules.services)

    def read_ahead(self, session: Session, request: CycleRequest) -> ReadAhead:
        """Ask for the next tasks of the lanes that the request's results will free."""
        names: dict[Kind, list[str]] = {kind: [] for kind in Kind}
        if self._may_read_ahead and session.is_pipelined and not request.closing:
            for name, model in categories_going_on(request.unstored).items():
                names[self._kind_of(name, model)].append(name)
        by_depth = {1: names[Kind.SHARED]} if names[Kind.SHARED] else {}
        if (ordinary := names[Kind.ORDINARY]) and request.capacity:
            batch_size = request.settings.processor.batch_size
            depth = self._sizer.rows_to_read(len(ordinary), request.capacity, batch_size)
            by_depth.setdefault(depth, []).extend(ordinary)
        return ReadAhead(session, by_depth)

    def plan(self, cycle: Cycle) -> Plan:
        """Take lanes, choose the tasks to start in them, and release the lanes that got none."""
        self._refresh(cycle)
        self._note_new_tasks(cycle)
        scans = {kind: self._scan(cycle, kind) for kind in self._searches}
        acquired = self._acquire(cycle, scans)
        packed = self._choose(cycle, acquired)
        released_work = self._release(cycle, packed, packed.exhausted | acquired.passed)
        released_work |= self._limiter.end(cycle.transaction, cycle.request, cycle.owned)
        plan = self._conclude(cycle, scans, packed, released_work)
        self._may_read_ahead = not (plan.starved or plan.wants_slots or cycle.snapshot.parked)
        return plan

    def _refresh(self, cycle: Cycle) -> None:
        """Bring up to date which categories may be served, and search again if more may."""
        transaction, snapshot, request, owned, *_ = cycle
        settings, now = request.settings, transaction.now
        prefixes = blocking.paused_prefixes(transaction.session) if snapshot.paused else []
        has_changed = self._filter.refresh(settings.categories, settings.rules, prefixes, now)
        if has_changed or settings.rules is not self._rules:
            self._rules = settings.rules
            kinds = list(Kind) if settings.uses_shared_workers else [Kind.ORDINARY]
            self._searches = {k: CategorySearch(self._filter.by_rank, self._rules) for k in kinds}
            self._moved = {}
        self._limiter.begin(transaction, request, owned)
        self._reorderings.exchange(transaction, request, cycle.made_ready)
        workers = settings.processor.workers
        if self._rebalancer.rebalance(transaction, owned, workers, request.peers):
            self.search_again()
        if self._unknown.take_ended_wait(now):
            self.search_again()
        if self._contention.retry_at <= now:
            self._contention.locked.clear()
            self.search_again()

    def _note_new_tasks(self, cycle: Cycle) -> None:
        """Tell a paused search the categories of new tasks, which it would be slow to come to."""
        session, now = cycle.transaction.session, cycle.transaction.now
        newest_id = cycle.snapshot.newest_id
        for kind, search in self._searches.items():
            if search.seen_id < newest_id and search.resumes_at(now) is not None:
                added = lanes.recently_added(session, search.seen_id, newest_id)
                search.seen_id = newest_id
                for name, model in added if self._limiter.waiters else ():
                    limit = self._rules.policy_in(model, name).limit
                    self._limiter.waiters.note_new_task(name, limit)
                names = (name for name, model in added if self._kind_of(name, model) is kind)
                search.note_work(self._filter.open.among(names), now)

    def _scan(self, cycle: Cycle, kind: Kind) -> Scan:
        """Tell a search how to read names in this cycle, and which ones to pass."""
        transaction, snapshot, request, owned, *_ = cycle
        rules, now = transaction.rules, transaction.now
        waiters = self._limiter.waiters or None

        def accepts(name: str, model: str | None) -> bool:
            if (name, 0) in owned.busy and rules.category(name).concurrency == 1:
                return False
            if self._contention.blocks(name) or (waiters and waiters.was_just_refused(name, now)):
                return False
            return model is None or self._kind_of(name, model) is kind

        with_models = len(self._searches) > 1
        read = partial(lanes.ready_categories, transaction.session, with_models=with_models)
        return Scan(read, accepts, now, snapshot.newest_id, request.settings.is_daemon)

    def _acquire(self, cycle: Cycle, scans: Mapping[Kind, Scan]) -> _Acquired:
        """Take the lanes of the categories that waited for a limit, and of the next in turn."""
        transaction, snapshot, request, owned, *_ = cycle
        now = transaction.now
        capacity = {Kind.ORDINARY: request.capacity, Kind.SHARED: request.slots}
        wanted = {**capacity, Kind.ORDINARY: request.capacity * self._sizer.lanes_per_batch}
        ours: dict[Kind, list[str]] = {kind: [] for kind in scans}
        for (name, _), model in owned.idle.items():
            ours[self._kind_of(name, model)].append(name)
        waited = self._limiter.waiters.due(now, sum(wanted[kind] for kind in scans))
        passed = set(waited)
        search_first = bool(waited) and self._search_goes_first
        # Stop after the first attempt that acquires a lane. Lanes are locked in sorted order
        # within one statement only, so a second statement could deadlock with a peer.
        for _ in range(_SEARCHES_PER_CYCLE):
            found = {
                kind: self._searches[kind].take(scan, wanted[kind])
                if search_first
                # At least one, so that many waiters for a limit do not stop the round.
                else self._searches[kind].take(scan, max(1, wanted[kind] - len(waited)), ours[kind])
                for kind, scan in scans.items()
                if wanted[kind]
            }
            names = self._in_order(
                [*found.values(), waited] if search_first else [waited, *found.values()]
            )
            if names and snapshot.paused:
                paused = candidates.paused_by_name(transaction, names)
                passed |= paused
                names = [name for name in names if name not in paused]
            seats = owned.acquire(transaction, names, sum(capacity[kind] for kind in scans))
            for kind, taken in found.items():
                lost = (name for name in taken if name not in seats and name not in passed)
                self._searches[kind].note_skips(lost, now)
            if seats or not any(self._searches[kind].has_more(now) for kind in found):
                break
            most = request.settings.processor.batch_size
            wanted = {kind: min(count * 4, most * capacity[kind]) for kind, count in wanted.items()}
            waited = []
        for name in self._moved.keys() & seats.keys():
            del self._moved[name]
        leading = set() if search_first else passed.intersection(seats)
        return _Acquired(seats, set(found.get(Kind.SHARED, ())), passed.difference(seats), leading)

    def _in_order(self, groups: Iterable[Sequence[str]]) -> list[str]:
        """Join lists of categories, the highest rank first, without those that must not start."""
        offered, stalled = self._rebalancer.offered, self._contention.stalled
        joined = self._filter.open.among(dict.fromkeys(chain.from_iterable(groups)))
        names = [name for name in joined if name not in offered and name not in stalled]
        if len(self._filter.by_rank) > 1:
            names.sort(key=lambda name: -self._rules.category(name).rank)
        return names

    def _choose(self, cycle: Cycle, acquired: _Acquired) -> Packed:
        """Read the first tasks of the lanes, and pack them into batches within the limits."""
        transaction, request = cycle.transaction, cycle.request
        rules, capacity = transaction.rules, request.capacity
        batch_size = request.settings.processor.batch_size
        seats, shared, passed, leading = acquired
        depth = self._sizer.rows_to_read(max(1, len(seats) - len(shared)), capacity, batch_size)
        ready = self._read(cycle, seats, {name: 1 if name in shared else depth for name in seats})
        allowances = self._limiter.lock(transaction, cycle.owned, ready, cycle.results)
        most_tasks = capacity * batch_size + request.slots
        packed = BatchBuilder(
            rules=rules,
            now=transaction.now,
            sizer=self._sizer,
            capacity=capacity,
            slots=request.slots,
            batch_size=batch_size,
            budget=most_tasks if request.max_tasks is None else request.max_tasks,
            shared=candidates.shared_tasks(transaction, ready)
            if len(self._searches) > 1
            else set(),
            allow_start=allowances.take,
            prepare=partial(claiming.prepare, transaction),
        ).pack(seats, ready, depth)
        self._limiter.settle(transaction, allowances, {*passed, *seats}.difference(packed.unserved))
        if capacity or request.slots:
            is_full = not packed.free_workers or bool(request.slots and not packed.free_slots)
            self._search_goes_first = is_full and bool(leading) and _serves_any(packed, leading)
        if capacity:
            more = self._searches[Kind.ORDINARY].has_more(transaction.now)
            self._sizer.learn_shape(packed, capacity, batch_size, more=more)
        self._requeue(packed, ready, shared, transaction.now)
        return packed

    def _read(self, cycle: Cycle, seats: Seats, depths: Mapping[str, int]) -> Candidates:
        transaction, snapshot, request, _, known, *_ = cycle
        if not seats:
            return {}
        ready = candidates.read_candidates(
            transaction,
            seats,
            depths,
            known,
            request.settings.name,
            any_parked=bool(snapshot.parked),
        )
        ready = self._unknown.cut(transaction, request, ready)
        if not self._contention.skip_locked:
            return ready
        unlocked = candidates.up_to_first_locked(transaction, ready)
        if unlocked.met_lock:
            self._contention.note_locked(unlocked.locked, transaction.now)
        return unlocked.candidates

    def _requeue(self, packed: Packed, ready: Candidates, shared: Set[str], now: float) -> None:
        """Return the categories that got no worker to the search for the kind that they need."""
        for name in reversed(packed.unserved):
            first = ready[name][0]
            needed = Kind.SHARED if packed.unserved[name] else Kind.ORDINARY
            search = self._searches[needed]
            if first.holds or self._kind_of(name, first.model) is not needed:
                self._moved[name] = needed
                search.put_back([name])
            elif (name in shared) == (needed is Kind.SHARED):
                search.put_back([name])
            else:  # It was not its turn in that search.
                search.note_work([name], now)

    def _release(self, cycle: Cycle, packed: Packed, without_work: Set[str]) -> bool:
        """Release the lanes that got no task, and tell whether any of them may have work."""
        transaction, _, request, owned, *_ = cycle
        started = [lane for chosen in (*packed.batches, packed.shared) for lane, _ in chosen]
        owned.occupy(started)

        def may_keep(name: str) -> bool:
            return not request.closing and name not in without_work and name in self._filter.open

        with_work = {
            name: model for (name, _), model in owned.idle.items() if name not in without_work
        }
        released = owned.release_idle(transaction, may_keep)
        # A category's next task is probably for the same kind of worker as its last.
        by_kind: dict[Kind, list[str]] = {kind: [] for kind in self._searches}
        for name in self._filter.open.among(with_work):
            if name not in packed.unserved:
                by_kind[self._kind_of(name, with_work[name])].append(name)
        for likely, names in by_kind.items():
            for kind, search in self._searches.items():
                search.note_work(names, transaction.now, is_likely=kind is likely)
        has_more_seats = transaction.rules.has_concurrency and any(
            transaction.rules.category(name).concurrency > 1 for name, _ in started
        )
        if packed.needs_retry or has_more_seats:
            self.search_again()
        return not released.isdisjoint(with_work)

    def _conclude(
        self, cycle: Cycle, scans: Mapping[Kind, Scan], packed: Packed, released_work: bool
    ) -> Plan:
        """Say what calls for the next cycle: free capacity, more capacity, or time."""
        request, now = cycle.request, cycle.transaction.now
        waiters = self._limiter.waiters
        reopens = waiters.next_at
        has_reopened = reopens is not None and reopens <= now
        has_room = {Kind.ORDINARY: packed.free_workers > 0, Kind.SHARED: packed.free_slots > 0}
        # Waiters that found no worker keep their place, so hurrying would not help them.
        searching = has_reopened and not packed.unserved and any(map(has_room.get, scans))
        is_short = dict.fromkeys(Kind, False)
        for kind, search in self._searches.items():
            if has_room[kind]:
                searching |= search.has_more(now)
            elif request.settings.is_daemon and not request.closing:
                upcoming = search.take(scans[kind], 1)
                search.put_back(upcoming)
                is_short[kind] = has_reopened or search.has_more(now)
        # A task that needs a retry may be locked by someone else, and then it is tried less often.
        is_stuck = packed.needs_retry and self._contention.skip_locked
        waits = [
            self._rebalancer.next_at,
            *(search.resumes_at(now) for search in self._searches.values()),
        ]
        instants = [*waits, self._filter.opens_at, self._contention.retry_at, self._unknown.next_at]
        if not has_reopened:
            instants.append(reopens)
        if packed.needs_retry:
            instants.append(now + (LOCKED_RETRY if is_stuck else 0))
        return Plan(
            batches=packed.batches,
            shared=packed.shared,
            released_work=released_work,
            searching=searching and not (is_stuck and not packed.batches),
            starved=is_short[Kind.ORDINARY],
            wants_slots=is_short[Kind.SHARED],
            # Like a snoozed task, one whose allowance is closed counts as not due.
            throttled=not waiters.all_wait_for_closures or any(at is not None for at in waits),
            next_at=min(instant for instant in instants if instant is not None),
        )

    def _kind_of(self, category: str, model: str | None) -> Kind:
        """Return the kind of worker that a category's task of this model is expected to need."""
        if len(self._searches) == 1 or model is None:
            return _ORDINARY
        if category in self._moved:
            return self._moved[category]
        return _SHARED if self._rules.policy_in(model, category).shared else _ORDINARY


def _serves_any(packed: Packed, categories: Set[str]) -> bool:
    chosen = (*packed.batches, packed.shared)
    return any(name in categories for batch in chosen for (name, _), _ in batch)
