"""Chooses the categories whose turn it is, and the tasks to start in them."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import partial
from itertools import chain
from math import inf
from time import monotonic
from typing import NamedTuple

from queued.domain.batch import ORDINARY, WorkerKind
from queued.domain.category_filter import CategoryFilter
from queued.domain.rules import Rules
from queued.domain.waiting import LOCKED, NO_PROCESSOR, Block
from queued.processor.dispatch import chunking, gates
from queued.processor.dispatch.batching import BatchBuilder
from queued.processor.dispatch.blocking import BlockKeeper
from queued.processor.dispatch.contention import LOCKED_RETRY
from queued.processor.dispatch.cycle import Cycle, CycleRequest, Outlook, Packed
from queued.processor.dispatch.limiter import Limiter
from queued.processor.dispatch.owned_lanes import Seats
from queued.processor.dispatch.rebalancer import Rebalancer
from queued.processor.dispatch.reserve import LaneReserve
from queued.processor.dispatch.search import CategorySearch, Entry, Scan
from queued.processor.dispatch.sizer import BatchSizer
from queued.store.backends.base import NamePage
from queued.store.categories import blocks, fronts, lanes, pauses
from queued.store.categories.fronts import Fronts, Rows
from queued.store.horizons import Horizons
from queued.store.session import Session
from queued.store.tasks import claiming
from queued.store.tasks.claiming import Chosen

_SEARCHES_PER_CYCLE = 4
# A look at a category that stays blocked costs about as much as passing so many names.
_SKIPS_PER_LOOK = 5
# Only dead entries make reads of names keep taking longer than this.
_READ_SECONDS, _SECONDS_PER_NAME = 0.002, 1e-4

Room = Mapping[WorkerKind, int]


class Plan(NamedTuple):
    """Holds the tasks to claim, and says what the search for work needs next."""

    batches: Mapping[WorkerKind, list[Chosen]]
    outlook: Outlook
    has_work_for_peers: bool
    has_offer: bool


class Planner:
    """Decides what starts next. It keeps what the search has learnt from one cycle to the next."""

    def __init__(self) -> None:
        self._rules = Rules()
        self._filter = CategoryFilter()
        # Each pool has its own room, and so its own search.
        self._searches: dict[WorkerKind, CategorySearch] = {}
        # Categories that wait in one search although their model belongs to another.
        self._moved: dict[str, WorkerKind] = {}
        # The tasks up to this id have been given to the searches that were paused.
        self._seen_id = 0
        self._search_at = inf
        self._offers_heard = 0
        self._sizer = BatchSizer()
        self._blocks = BlockKeeper()
        self._rebalancer = Rebalancer()
        self._reserve = LaneReserve()
        # Whether a freed lane will probably go on, with tasks that no outcome changes.
        self._may_read_ahead = False

    def search_again(self) -> None:
        """Note that any category may have new work."""
        for search in self._searches.values():
            search.wake()

    def note_rollback(self) -> None:
        """Note that the latest plan may not have been committed."""
        self._blocks.note_rollback()
        self.search_again()

    def stop_parking(self) -> None:
        self._blocks.stop_parking()

    def read_ahead(
        self, session: Session, request: CycleRequest, horizons: Horizons
    ) -> Callable[[], Rows]:
        """Ask for the next tasks of the lanes that will be freed, in the fence's round trip.

        That is before their outcomes are stored, so it is only for those that change no front.
        """
        if not (self._may_read_ahead and session.is_pipelined and request.room):
            return dict
        models = request.unstored.categories_going_on()
        kinds = {
            name: self._kind_of(name, model)
            for name, model in models.items()
            if self._is_exclusive(name)
        }
        return fronts.read_soon(session, self._depths(kinds, request), horizons.ready)

    def plan(self, cycle: Cycle, room: Room, read_ahead: Callable[[], Rows]) -> Plan:
        """Take lanes, choose the tasks to start in them, and release the lanes that got none."""
        # 1. Tell the searches what may have become ready.
        applied = cycle.applied
        made_work = applied.has_moved or any(row.parent_id for row, _ in applied.completed)
        self._refresh_filter(cycle)
        has_new_ranges = cycle.survey.restrict_to(self._filter.open.spans)
        known = {} if has_new_ranges or made_work or cycle.snapshot.parked else read_ahead()
        # When the last task ends, look once more: it may have added tasks without a wake-up.
        has_ended = cycle.stored.results and not (cycle.lanes.busy or any(known.values()))
        if cycle.request.woken or made_work or has_ended:
            self.search_again()
        self._refresh(cycle)

        # 2. Take the lanes whose turn it is, read their fronts, and pack those that may start.
        scans = {kind: self._scan(cycle, kind) for kind in self._searches}
        seats, expected = self._acquire(cycle, room, scans)
        depths = self._depths(expected, cycle.request)
        read = self._read(cycle, seats, depths, known)
        if self._rules.has_chunks:
            read = self._read_more_for_chunks(cycle, room, seats, depths, read)
        admitted, blocked = gates.admit(cycle, read)
        limiter = Limiter(cycle, admitted)
        packed = self._pack(cycle, room, seats, admitted, limiter, max(depths.values(), default=1))
        started = {name for name, _ in packed.lanes}

        # 3. Each category that got no start is blocked, keeps its turn, or has no work.
        refused, promised = limiter.close(admitted[name][0] for name in admitted.keys() - started)
        blocked |= {
            name: packed.filling[name] for name in packed.filling.keys() - started
        } | refused
        unserved = {name: kind for name, kind in packed.unserved.items() if name not in blocked}
        self._requeue(cycle, unserved, expected, admitted)
        without_work = seats.keys() - started - unserved.keys()
        has_released = self._release(cycle, packed, without_work, blocked.keys())
        self._reserve.note_empty(name for name in without_work if not read.rows[name])
        cycle.lanes.store_permits(cycle.transaction, limiter.permits)
        called = [name for name in promised if name in unserved or name not in seats]
        in_vain = self._blocks.end(cycle, seats.keys(), blocked, called)
        unblocked = cycle.released - started
        self._note_blocks(cycle, scans, blocked, in_vain, unblocked)

        # 4. Say what calls for the next cycle.
        outlook = self._look_ahead(cycle, scans, packed, cycle.monotonic(limiter.next_at))
        self._may_read_ahead = not (outlook.short or made_work or cycle.snapshot.parked)
        ended = (each.claim.lane[0] for each in cycle.stored.results.values() if blocked)
        is_for_peer = any(blocked[n].reason == NO_PROCESSOR for n in ended if n in blocked)
        has_news = made_work or has_released or is_for_peer or bool(unblocked)
        return Plan(packed.batches, outlook, has_news, self._rebalancer.has_offered)

    def _refresh_filter(self, cycle: Cycle) -> None:
        """Bring up to date which categories may be served."""
        session, now = cycle.transaction.session, cycle.transaction.now
        settings = cycle.request.settings
        prefixes = pauses.prefixes(session) if cycle.snapshot.paused else []
        has_changed = self._filter.refresh(settings.categories, settings.rules, prefixes, now)
        if has_changed or settings.rules is not self._rules:
            self._rules = settings.rules
            self._searches = {
                k: CategorySearch(self._filter.by_rank, self._rules) for k in settings.pools
            }
            self._moved = {}

    def _refresh(self, cycle: Cycle) -> None:
        """Learn from the results, update the permits, and tell the searches of new work."""
        session = cycle.transaction.session
        self._sizer.learn_durations(cycle.stored.results.values(), self._rules)
        counted = {name for name, limit in cycle.limits.items() if limit.counts_running}
        cycle.lanes.match_permits_to_rules(cycle.transaction, counted)
        self._note_work(cycle, dict.fromkeys(self._rebalancer.rebalance(cycle)))
        if self._offers_heard != cycle.request.offers_heard:
            self._offers_heard = cycle.request.offers_heard
            for search in self._searches.values():
                search.end_pauses()
        if self._search_at <= cycle.began:
            self._search_at = inf
            self.search_again()
        # A search that is paused would be slow to come to new tasks, so it is told of them.
        if any(search.resumes_at(cycle.began) < inf for search in self._searches.values()):
            ids = self._seen_id, cycle.snapshot.newest_id
            self._seen_id = cycle.snapshot.newest_id
            self._note_work(cycle, lanes.newly_ready(session, *ids, cycle.touched()))

    def _scan(self, cycle: Cycle, kind: WorkerKind) -> Scan:
        """Tell a search how to read names in this cycle, and which ones to pass."""
        busy = cycle.lanes.busy

        def accepts(name: str, model: str | None) -> bool:
            if (name, 0) in busy and self._is_exclusive(name):
                return False
            return model is None or self._kind_of(name, model) is kind

        def read(low: str, high: str, count: int, newest_id: int | None) -> list[Entry]:
            session, began = cycle.transaction.session, monotonic()
            wanted = NamePage(low, high, count, with_models=len(self._searches) > 1)
            wanted = wanted if newest_id is None else wanted._replace(newest=newest_id)
            page = cycle.survey.categories(session, wanted)
            usual = cycle.round_trip + _READ_SECONDS + len(page) * _SECONDS_PER_NAME
            scan.wasted = max(0, monotonic() - began - usual)
            return page

        may_pause = not cycle.request.until_empty
        scan = Scan(read, accepts, cycle.began, cycle.snapshot.newest_id, may_pause)
        return scan

    def _acquire(
        self, cycle: Cycle, room: Room, scans: Mapping[WorkerKind, Scan]
    ) -> tuple[Seats, dict[str, WorkerKind]]:
        """Take the lanes of the categories whose turn it is, and of those whose block may be over.

        It also returns the pool that each one is expected to need.
        """
        wanted = {
            kind: self._sizer.lanes_to_take(kind, room[kind]) for kind in scans if kind in room
        }
        ours: dict[WorkerKind, list[str]] = {kind: [] for kind in scans}
        for (name, _), model in cycle.lanes.idle.items():
            ours[self._kind_of(name, model)].append(name)
        unblocked = self._blocks.begin(cycle, sum(wanted.values()))
        # Stop after the first attempt that acquires a lane. Lanes are locked in sorted order
        # within one statement only, so a second statement could deadlock with a peer.
        for _ in range(_SEARCHES_PER_CYCLE):
            found = {k: self._searches[k].take(scans[k], wanted[k], ours[k]) for k in wanted}
            names = self._in_order(cycle, [*found.values(), unblocked])
            seats = cycle.lanes.acquire(cycle.transaction, names, sum(room.values()))
            for kind, taken in found.items():
                self._searches[kind].note_skips(
                    scans[kind], [n for n in taken if n not in seats], 1
                )
            if seats or not any(self._searches[kind].has_more(cycle.began) for kind in found):
                break
            most = cycle.request.settings.processor.batch_size
            wanted = {kind: min(count * 4, most * room[kind]) for kind, count in wanted.items()}
        for name in self._moved.keys() & seats.keys():
            del self._moved[name]
        kinds = {name: kind for kind, taken in found.items() for name in taken}
        return seats, {name: kinds.get(name, ORDINARY) for name in seats}

    def _in_order(self, cycle: Cycle, groups: Iterable[Sequence[str]]) -> list[str]:
        """Join lists of categories, the highest rank first, without those that must not start."""
        offered, stalled = self._rebalancer.offered, cycle.stalled.categories
        joined = self._filter.open.among(dict.fromkeys(chain.from_iterable(groups)))
        names = [name for name in joined if name not in offered and name not in stalled]
        if len(self._filter.by_rank) > 1:
            names.sort(key=lambda name: -self._rules.category(name).rank)
        return names

    def _depths(self, kinds: Mapping[str, WorkerKind], request: CycleRequest) -> dict[str, int]:
        """Decide how many tasks to read for each seat of these categories."""
        count = max(1, sum(kind is ORDINARY for kind in kinds.values()))
        batch_size = request.settings.processor.batch_size
        depth = self._sizer.rows_to_read(count, request.room.get(ORDINARY, 0), batch_size)
        return {name: depth if kind is ORDINARY else 1 for name, kind in kinds.items()}

    def _read(self, cycle: Cycle, seats: Seats, depths: Mapping[str, int], known: Rows) -> Fronts:
        unread = {name: depths[name] * len(seats[name]) for name in seats if name not in known}
        reader = cycle.horizons.ready, cycle.request.settings.name
        rows, holders = fronts.read(cycle.transaction, unread, *reader) if unread else ({}, {})
        return Fronts(rows | {name: known[name] for name in known.keys() & seats.keys()}, holders)

    def _read_more_for_chunks(
        self, cycle: Cycle, room: Room, seats: Seats, depths: Mapping[str, int], read: Fronts
    ) -> Fronts:
        deeper = chunking.deeper_reads(self._rules, read.rows, depths, room)
        more = self._read(cycle, {name: seats[name] for name in deeper}, deeper, {})
        holders = {name: each for name, each in read.holders.items() if name not in deeper}
        return Fronts(read.rows | more.rows, holders | more.holders)

    def _pack(
        self, cycle: Cycle, room: Room, seats: Seats, admitted: Rows, limiter: Limiter, depth: int
    ) -> Packed:
        request = cycle.request
        batch_size = request.settings.processor.batch_size
        searches, has_called = self._searches.items(), bool(self._blocks.called)
        have_more = {kind for kind, each in searches if has_called or each.has_more(cycle.began)}
        packed = BatchBuilder(
            rules=self._rules,
            now=cycle.transaction.now,
            sizer=self._sizer,
            room={kind: room.get(kind, 0) for kind in self._searches},
            batch_size=batch_size,
            budget=inf if request.max_tasks is None else request.max_tasks,
            limiter=limiter,
            have_more=have_more,
            may_wait=not request.until_empty,
            prepare=partial(claiming.prepare, cycle.transaction),
        ).pack(seats, admitted, depth)
        cycle.chosen = packed
        if ORDINARY in room:
            self._sizer.learn_shape(packed, room[ORDINARY], batch_size, more=ORDINARY in have_more)
        return packed

    def _requeue(
        self,
        cycle: Cycle,
        unserved: Mapping[str, WorkerKind],
        expected: Mapping[str, WorkerKind],
        rows: Rows,
    ) -> None:
        """Keep the place of each category that found no room, in the search of its pool."""
        for name, needed in reversed(list(unserved.items())):
            if needed is not self._kind_of(name, rows[name][0].model):
                self._moved[name] = needed
            if needed is expected[name] or name in self._moved:
                self._searches[needed].put_back([name])
            else:  # It was not its turn in that search.
                self._searches[needed].note_work([name], cycle.began)

    def _release(
        self, cycle: Cycle, packed: Packed, without_work: Set[str], blocked: Set[str]
    ) -> bool:
        """Release the lanes that got no task, and tell whether any of them may have work."""
        owned = cycle.lanes
        owned.occupy(packed.lanes, packed.in_chunks)
        idle = {name: model for (name, _), model in owned.idle.items() if name not in without_work}
        may_keep = () if cycle.request.closing else set(self._filter.open.among(idle))
        unwanted = blocked | self._rebalancer.offered.keys()
        reserved = self._reserve.choose(cycle, packed, self._filter, unwanted)
        has_given_up = bool(owned.reserved) and not reserved
        released = owned.release_idle(cycle.transaction, may_keep, reserved, cycle.horizons)
        self._note_work(cycle, {n: model for n, model in idle.items() if n not in packed.unserved})
        has_more_seats = self._rules.has_concurrency and any(
            self._rules.category(name).concurrency > 1 for name, _ in packed.lanes
        )
        if packed.needs_retry or has_more_seats:
            self.search_again()
        return has_given_up or not released.isdisjoint(idle)

    def _note_work(self, cycle: Cycle, models: Mapping[str, str | None]) -> None:
        """Tell the searches of categories that may have work, most likely of these models."""
        by_kind: dict[WorkerKind, list[str]] = {kind: [] for kind in self._searches}
        for name in self._filter.open.among(models):
            by_kind[self._kind_of(name, models[name])].append(name)
        for likely, names in by_kind.items():
            for kind, search in self._searches.items():
                search.note_work(names, cycle.began, is_likely=kind is likely)

    def _note_blocks(
        self,
        cycle: Cycle,
        scans: Mapping[WorkerKind, Scan],
        blocked: Mapping[str, Block],
        in_vain: Set[str],
        released: Set[str],
    ) -> None:
        """Slow the searches down for the looks that were in vain, and wake them for releases."""
        for kind, search in self._searches.items() if in_vain else ():
            search.note_skips(scans[kind], in_vain, _SKIPS_PER_LOOK)
        if released:
            self._note_work(cycle, dict.fromkeys(released))
        # Nothing announces the end of a lock.
        if not cycle.request.until_empty and any(b.reason == LOCKED for b in blocked.values()):
            self._search_at = min(self._search_at, cycle.began + LOCKED_RETRY)

    def _look_ahead(
        self, cycle: Cycle, scans: Mapping[WorkerKind, Scan], packed: Packed, opens_at: float
    ) -> Outlook:
        """Say what calls for the next cycle: free room, more room, or time."""
        request, now = cycle.request, cycle.began
        searching = self._blocks.is_reviewing and not cycle.lanes.busy
        short = set()
        for kind, search in self._searches.items():
            if packed.room_left[kind]:
                # Called categories that found no room keep their place, so hurrying is no help.
                searching |= search.has_more(now) or bool(
                    self._blocks.called and not packed.unserved
                )
            elif request.settings.is_daemon and not request.closing:
                search.put_back(search.take(scans[kind], 1))
                if search.has_more(now) or self._blocks.called:
                    short.add(kind)
        instants = [opens_at, self._blocks.next_at, self._rebalancer.next_at, self._search_at]
        instants += (search.resumes_at(now) for search in self._searches.values())
        instants += cycle.monotonic(self._filter.opens_at), self._reserve.next_at
        # A task that needs a retry may be locked by someone else, and then it is tried less often.
        is_stuck = packed.needs_retry and cycle.contention.skip_locked
        if packed.needs_retry:
            instants.append(now + (LOCKED_RETRY if is_stuck else 0))
        searching &= not (is_stuck and not packed.lanes)
        is_idle = request.until_empty and not (searching or cycle.lanes.busy)
        throttled = is_idle and (
            bool(self._rebalancer.offered)
            or (
                self._rules.has_limits
                and blocks.any_throttled(cycle.transaction.session, self._filter.open.spans)
            )
        )
        return Outlook(min(instants), searching, short, throttled)

    def _is_exclusive(self, category: str) -> bool:
        return self._rules.category(category).concurrency == 1

    def _kind_of(self, category: str, model: str | None) -> WorkerKind:
        """Return the kind of worker that a category's task of this model is expected to need."""
        if len(self._searches) == 1 or model is None:
            return ORDINARY
        return self._moved.get(category) or WorkerKind.of(self._rules.policy_in(model, category))
