"""Takes, keeps and releases the lanes of one processor."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence, Set
from itertools import chain, islice

from queued.domain.batch import Lane, LaneResult, WorkerKind
from queued.domain.rules import Rules
from queued.store.categories import allowances, lanes
from queued.store.horizons import Horizons
from queued.store.transaction import Transaction

# For each category, the lanes of it that we hold and that have nothing running.
Seats = dict[str, list[Lane]]
# For each lane, the limits towards whose `running` it counts.
Permits = Mapping[Lane, tuple[str, ...]]


class OwnedLanes:
    """Knows which lanes a processor holds. A cycle changes a copy, which counts once committed."""

    def __init__(self, processor_id: int) -> None:
        self.busy: dict[Lane, WorkerKind] = {}
        # Nothing runs in these. Between two cycles they are only those that are kept for a tree,
        # whose children stay on their parent's processor. Each has the model that last ran in it.
        self.idle: dict[Lane, str | None] = {}
        # Nothing runs in these either, and they are not known to have work: see `LaneReserve`.
        self.reserved: set[Lane] = set()
        # The lanes that count towards the `running` of a limit, and the rules that say so.
        self.permits: Permits = {}
        self._permits_follow: tuple[Rules, Set[str]] | None = None
        # The busy lanes of chunks, other than the first of each, which has the permits for all.
        self._in_chunks: Set[Lane] = frozenset()
        self._kept_for_tree: set[Lane] = set()
        # In this cycle, a task of a tree has ended in each of these.
        self._ran_tree: set[Lane] = set()
        # In this cycle, each of these has been given tasks.
        self._started: Collection[Lane] = ()
        # The results whose lanes stay busy, because the end of one of their tasks has stalled.
        self._withheld: Sequence[LaneResult] = ()
        self._processor_id = processor_id

    def copy(self) -> "OwnedLanes":
        duplicate = OwnedLanes(self._processor_id)
        duplicate.busy = dict(self.busy)
        duplicate._withheld = self._withheld
        duplicate.idle = dict(self.idle)
        duplicate.reserved = set(self.reserved)
        duplicate._kept_for_tree = set(self.idle)
        duplicate.permits = self.permits
        duplicate._in_chunks = self._in_chunks
        duplicate._permits_follow = self._permits_follow
        return duplicate

    @property
    def held(self) -> set[Lane]:
        return {*self.busy, *self.idle, *self.reserved}

    @property
    def releasable(self) -> list[Lane]:
        """Return the idle lanes that no tree needs."""
        in_trees = self._kept_for_tree | self._ran_tree
        return [lane for lane in self.idle if lane not in in_trees]

    def free(self, results: Iterable[LaneResult], stalled: Set[Lane]) -> None:
        """Note that the tasks of these results have ended. A stalled lane is freed later."""
        results = [*self._withheld, *results]
        self._withheld = [each for each in results if each.claim.lane in stalled] if stalled else ()
        for claim, _, outcomes, _, frees_lane in results:
            if frees_lane and claim.lane not in stalled:
                del self.busy[claim.lane]
                self.idle[claim.lane] = claim.rows[0].model
                if claim.rows[0].place is not None or (outcomes and outcomes[-1].effects):
                    self._ran_tree.add(claim.lane)

    def occupy(self, started: Mapping[Lane, WorkerKind], in_chunks: Set[Lane]) -> None:
        self._in_chunks = (self._in_chunks & self.busy.keys()) | in_chunks
        self._started = started
        self.busy |= started
        for lane in started:
            del self.idle[lane]

    def acquire(self, transaction: Transaction, names: Sequence[str], capacity: int) -> Seats:
        """Take a lane in each of the categories, unless another processor has it."""
        wanted: Seats = {}
        # A category gets a second seat only for capacity that no other category wants.
        spare = max(0, capacity - len(names))
        for name in names:
            concurrency = transaction.rules.category(name).concurrency
            if concurrency == 1:
                wanted[name] = [] if (name, 0) in self.busy else [(name, 0)]
            else:
                wanted[name] = self._usable_seats(transaction, name, concurrency, 1 + spare)
                spare -= max(0, len(wanted[name]) - 1)
        new = [lane for each in wanted.values() for lane in each if lane not in self.idle]
        ours = self.reserved.intersection(new)
        self.reserved -= ours
        taken = lanes.take(transaction.session, self._processor_id, set(new) - ours)
        self.idle |= dict.fromkeys(ours | taken)
        seats = {name: [lane for lane in wanted[name] if lane in self.idle] for name in wanted}
        return {name: held for name, held in seats.items() if held}

    def release_idle(
        self,
        transaction: Transaction,
        may_keep: Container[str],
        to_reserve: Set[Lane],
        horizons: Horizons,
    ) -> set[str]:
        """Release the idle lanes, and return their categories.

        It keeps those that are to be reserved, and those in which a tree goes on, if it may.
        Call it after all other work on lanes: whoever wants one of these waits for our commit.
        """
        session = transaction.session
        ran_tree = [lane for lane in self._ran_tree if lane in self.idle and lane[0] in may_keep]
        kept = {lane for lane in self._kept_for_tree if lane in self.idle and lane[0] in may_keep}
        if ran_tree:
            names = [name for name, _ in ran_tree]
            firsts = transaction.backend.read_ready(session, names, 1, horizons.ready)
            going_on = {row.run_category for row in firsts if row.place or row.step}
            kept.update(lane for lane in ran_tree if lane[0] in going_on)
        unused = (self.idle.keys() - kept) | self.reserved
        self.reserved = unused & to_reserve
        released = unused - to_reserve
        lanes.release(session, self._processor_id, released)
        self.idle = {lane: self.idle[lane] for lane in kept}
        return {name for name, _ in released}

    def store_permits(self, transaction: Transaction, granted: Permits) -> None:
        """Store the permits that this cycle has given out or back. Call it after `release_idle`."""
        if self.permits or granted:
            kept = {lane: self.permits[lane] for lane in self.permits.keys() - self._started}
            both = {**kept, **granted}
            self._replace_permits(
                transaction, {lane: both[lane] for lane in self.busy.keys() & both.keys()}
            )

    def match_permits_to_rules(self, transaction: Transaction, counted: Set[str]) -> None:
        """Make the running tasks count towards their present limits, after a change of those."""
        rules, before = transaction.rules, self._permits_follow
        if before and before[0] is rules and before[1] == counted:
            return
        self._permits_follow = rules, counted
        if self.busy and (self.permits or counted):
            claimed = allowances.claimed_models(transaction.session, self._processor_id)
            limits = {
                name: tuple(each for each in rules.policy_in(model, name).limit if each in counted)
                for name, model in claimed
            }
            starts = self.busy.keys() - self._in_chunks
            wanted = {lane: limits[lane[0]] for lane in starts if limits.get(lane[0])}
            self._replace_permits(transaction, wanted)

    def _replace_permits(self, transaction: Transaction, wanted: Permits) -> None:
        # A lane that has been released took its permit with it.
        changes = {
            lane: wanted.get(lane, ())
            for lane in self.held.intersection({*self.permits, *wanted})
            if wanted.get(lane) != self.permits.get(lane)
        }
        allowances.assign_permits(transaction.session, self._processor_id, changes)
        self.permits = wanted

    def _usable_seats(
        self, transaction: Transaction, name: str, concurrency: int, count: int
    ) -> list[Lane]:
        """Return up to `count` lanes of a category: our idle ones, then those that nobody holds."""
        taken = lanes.seats(transaction.session, name)
        ours = (seat for seat in taken if (name, seat) in self.idle and seat < concurrency)
        unheld = (seat for seat in range(concurrency) if seat not in taken)
        return [(name, seat) for seat in islice(chain(ours, unheld), count)]
