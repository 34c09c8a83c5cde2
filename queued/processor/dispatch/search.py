"""Decides which categories go next: by rank, then families in turn, then categories in turn.

A family is the categories whose names agree up to the first colon. Names are read a page at a time
from the index of ready tasks, so the memory used does not follow the backlog.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from math import inf

from queued.domain.category_filter import NameRanges
from queued.domain.rules import Rules
from queued.domain.time_share import TimeShare
from queued.parsing.patterns import END, after, family_prefix, span

# A category, and the model of its first ready task if that is known and needed.
Entry = tuple[str, str | None]

_SMALLEST_PAGE = 16
_LARGEST_IDLE_PAGE = 512
_PAGES_PER_CYCLE = 8
# With more families than this, the categories of the others take turns as if each were one.
_MOST_FAMILIES = 1000
# A cursor may waste this share of the time: on categories that cannot start, and on the entries of
# finished tasks, which an old snapshot keeps in the index. Each category found makes up for some.
_WASTED_SHARE, _FREE_SECONDS, _LONGEST_PAUSE = 0.025, 0.001, 5.0
# Slow reads have a budget of their own, with room for the moments when the machine is busy.
_FREE_READ_SECONDS = 0.2
_SKIP_SECONDS = 1e-5
_FIND_SECONDS = 10 * _SKIP_SECONDS


@dataclass
class Scan:
    """Gives the search what it needs during one cycle."""

    # Reads up to so many categories, from one name up to another, that have a ready task with an
    # id no higher than the last argument, if that is given.
    read: Callable[[str, str, int, int | None], list[Entry]]
    # Tells whether a category is worth taking now.
    accepts: Callable[[str, str | None], bool]
    # On the monotonic clock.
    now: float
    newest_id: int
    # False for a caller that cannot come back later, such as the in-process Processor.
    may_pause: bool = True
    pages_left: int = _PAGES_PER_CYCLE
    # How much longer the latest read took than its names account for.
    wasted: float = 0.0
    # The categories that have made up for waste, on the assumption that they can start.
    credited: set[str] = field(default_factory=set)


class Cursor:
    """Goes round one range of names. It rests after a whole round that began since the last wake.

    A round leaves out the tasks that were added during it. Otherwise new names that keep sorting
    ahead of the cursor would keep it from ever coming back to the start.
    """

    def __init__(self, ranges: NameRanges, low: str, high: str) -> None:
        # What has been read and waits for its turn: categories, and in the top cursor, families.
        self.waiting: OrderedDict[str | Cursor, str | None] = OrderedDict()
        self.round_is_due = False
        # Where the next page begins. None between two rounds.
        self.position: str | None = None
        # Whether it reads pages itself. A small family is filled by the top cursor.
        self.reads = False
        self.page_size = _SMALLEST_PAGE
        self._ranges = ranges
        self._low = low
        self._high = min(high, ranges.end)
        self._newest_id: int | None = None
        self._round_began = 0.0
        self._round_wasted = 0.0
        self._budget = TimeShare(_WASTED_SHARE, _FREE_SECONDS, _LONGEST_PAUSE)
        self._read_budget = TimeShare(_WASTED_SHARE, _FREE_READ_SECONDS, _LONGEST_PAUSE)

    @property
    def has_pages(self) -> bool:
        return self.position is not None or self.round_is_due

    @property
    def resumes_at(self) -> float:
        return max(self._budget.resumes_at, self._read_budget.resumes_at)

    def is_paused(self, now: float) -> bool:
        return now < self.resumes_at

    def end_pause(self) -> None:
        self._budget.reset()
        self._read_budget.reset()

    def can_read(self, scan: Scan) -> bool:
        return self.has_pages and scan.pages_left > 0 and not self.is_paused(scan.now)

    def read_page(self, scan: Scan, wanted: int) -> list[Entry]:
        """Read the next page. Pages double while they are full, up to what is wanted."""
        if self.position is None:
            self.begin_round(scan, self._low)
        elif self._newest_id is None and scan.now != self._round_began:
            self._newest_id = scan.newest_id
        size = self.page_size
        low = self._ranges.first_from(self.position or "")
        page = scan.read(low, self._high, size, self._newest_id) if low < self._high else []
        scan.pages_left -= low < self._high
        self.position = after(page[-1][0]) if len(page) == size else None
        self._round_wasted += scan.wasted if low < self._high else 0
        if self.position is None:  # A slow index delays the next round, and not this one.
            self._read_budget.charge(self._round_wasted if scan.may_pause else 0, scan.now)
            self._round_wasted = 0
        largest = max(wanted + 1, _LARGEST_IDLE_PAGE if self._budget.is_in_debt(scan.now) else 0)
        self.page_size = max(_SMALLEST_PAGE, min(size * 8, largest))
        models = dict(page)
        return [(name, models[name]) for name in self._ranges.among(models)]

    def begin_round(self, scan: Scan, position: str) -> None:
        self.position = position
        self.round_is_due = False
        self._round_began = scan.now
        self._newest_id = None

    def check(self, scan: Scan, name: str, model: str | None) -> bool:
        """Tell whether a category that this cursor has read is accepted, and keep count."""
        is_accepted = scan.accepts(name, model)
        if not is_accepted:
            self.charge(scan, _SKIP_SECONDS)
        elif self._budget.is_in_debt(scan.now):
            self.charge(scan, -_FIND_SECONDS)
            scan.credited.add(name)
        return is_accepted

    def charge(self, scan: Scan, seconds: float) -> None:
        if scan.may_pause:
            self._budget.charge(seconds, scan.now)

    def put_first(self, turn: "str | Cursor") -> None:
        self.waiting[turn] = None
        self.waiting.move_to_end(turn, last=False)


class FamilyTurns:
    """Lets the families of one rank take turns, and the categories within each family.

    The top cursor goes through the names, and gives each family one turn per round. It jumps over
    a large family, which has a cursor of its own. Capacity that is left goes to those in turn.
    """

    def __init__(self, ranges: NameRanges) -> None:
        self._ranges = ranges
        self._top = Cursor(ranges, "", END)
        self._top.round_is_due = True
        # The families that have several categories with work, by prefix, next turn first.
        self._families: OrderedDict[str, Cursor] = OrderedDict()

    @property
    def cursors(self) -> list[Cursor]:
        return [self._top, *self._families.values()]

    def wake(self) -> None:
        self._top.round_is_due = True

    def note_work(self, names: Iterable[str], now: float, *, is_likely: bool) -> None:
        """Note that categories may have work. If that is likely, a pause does not delay them."""
        for reader, group in groupby(names, self.reader_of):
            reader.round_is_due = True
            if is_likely and reader.is_paused(now):
                reader.waiting.update(dict.fromkeys(group))

    def put_back(self, name: str) -> None:
        """Give the next turn to a category that was taken, and not served."""
        family = self._families.get(family_prefix(name))
        (family or self._top).put_first(name)
        if family:
            self._top.put_first(family)

    def take(self, scan: Scan, count: int) -> list[str]:
        """Return the categories whose turn it is, up to `count`."""
        found: dict[str, None] = {}
        for name in self._in_turn(scan, count) if count > 0 else ():
            found[name] = None
            if len(found) == count:
                break
        return list(found)

    def _in_turn(self, scan: Scan, wanted: int) -> Iterator[str]:
        top = self._top
        while top.waiting or top.can_read(scan):
            if not top.waiting:
                self._read_top_page(scan, wanted)
                continue
            turn, model = top.waiting.popitem(last=False)
            if isinstance(turn, str):
                name = turn if top.check(scan, turn, model) else None
            else:
                name = self._next_of(turn, scan, wanted)
            if name is not None:
                yield name
        ring = deque(self._families.items())
        while ring:
            prefix, family = ring.popleft()
            name = self._next_of(family, scan, wanted)
            if name is not None:
                ring.append((prefix, family))
                self._families.move_to_end(prefix)
                yield name
            elif not family.has_pages and not family.is_paused(scan.now):
                del self._families[prefix]

    def _next_of(self, family: Cursor, scan: Scan, wanted: int) -> str | None:
        reader = family if family.reads else self._top
        while family.waiting or family.can_read(scan):
            if not family.waiting:
                family.waiting.update(family.read_page(scan, wanted))
                continue
            name, model = family.waiting.popitem(last=False)
            if isinstance(name, str) and reader.check(scan, name, model):
                return name
        return None

    def _read_top_page(self, scan: Scan, wanted: int) -> None:
        """Read a page of names, and give each family in it one turn."""
        top = self._top
        page = top.read_page(scan, wanted)
        if len(self._families) >= _MOST_FAMILIES:
            self._families = OrderedDict(
                (prefix, each)
                for prefix, each in self._families.items()
                if each.waiting or each.has_pages
            )
        for prefix, group in groupby(page, lambda entry: family_prefix(entry[0])):
            members = list(group)
            goes_on = bool(prefix) and top.position == after(members[-1][0])
            is_new = prefix not in self._families
            has_room = len(self._families) < _MOST_FAMILIES
            if not prefix or (is_new and not (has_room and (goes_on or len(members) > 1))):
                top.waiting.update(members)
                continue
            low, high = span(f"{prefix}*")
            family = self._families.setdefault(prefix, Cursor(self._ranges, low, high))
            top.waiting[family] = None
            if family.has_pages or family.is_paused(scan.now):
                family.round_is_due = True
            else:
                family.waiting.update(members)
                family.reads = goes_on
                if goes_on:
                    family.begin_round(scan, after(members[-1][0]))
            if goes_on:
                top.position = high
                if len(members) * 2 > len(page):  # A long page would mostly be read in vain.
                    top.page_size = _SMALLEST_PAGE

    def reader_of(self, name: str) -> Cursor:
        """Return the cursor that would come across a category."""
        family = self._families.get(family_prefix(name)) if self._families else None
        return family if family and family.reads else self._top


class CategorySearch:
    """Finds the next categories for one kind of worker, the highest rank first."""

    def __init__(self, by_rank: Mapping[int, NameRanges], rules: Rules) -> None:
        self._ranks = {rank: FamilyTurns(ranges) for rank, ranges in by_rank.items()}
        self._rules = rules

    def has_more(self, now: float) -> bool:
        """Tell whether it could find more categories right now."""
        return any(c.waiting or (c.has_pages and not c.is_paused(now)) for c in self._cursors())

    def resumes_at(self, now: float) -> float:
        """Return when the first paused cursor goes on, which is never if none is paused."""
        paused = (c.resumes_at for c in self._cursors() if c.has_pages and c.is_paused(now))
        return min(paused, default=inf)

    def wake(self) -> None:
        """Note that any category may have new work."""
        for turns in self._ranks.values():
            turns.wake()

    def end_pauses(self) -> None:
        """Let every cursor read at once, however much time it has wasted."""
        for cursor in self._cursors():
            cursor.end_pause()

    def note_work(self, names: Iterable[str], now: float, *, is_likely: bool = True) -> None:
        for turns, group in groupby(names, self._turns_of):
            turns.note_work(group, now, is_likely=is_likely)

    def note_skips(self, scan: Scan, names: Iterable[str], skips: int) -> None:
        """Note that categories that were taken could not start after all, at this cost each."""
        for name in names:
            credit = _FIND_SECONDS if name in scan.credited else 0
            self._turns_of(name).reader_of(name).charge(scan, credit + skips * _SKIP_SECONDS)

    def put_back(self, names: Sequence[str]) -> None:
        for name in reversed(names):
            self._turns_of(name).put_back(name)

    def take(self, scan: Scan, count: int, ours: Sequence[str] = ()) -> list[str]:
        """Return up to `count` categories.

        `ours` are those whose task has just ended. They go on if no other of their rank waits.
        """
        found: dict[str, None] = {}
        for rank, turns in self._ranks.items():
            found |= dict.fromkeys(turns.take(scan, count - len(found)))
            ranked = ours if len(self._ranks) == 1 else [n for n in ours if self._rank(n) == rank]
            others = (name for name in ranked if name not in found)
            found |= dict.fromkeys(islice(others, max(0, count - len(found))))
        return list(found)

    def _cursors(self) -> Iterator[Cursor]:
        return (cursor for turns in self._ranks.values() for cursor in turns.cursors)

    def _rank(self, name: str) -> int:
        return self._rules.category(name).rank

    def _turns_of(self, name: str) -> FamilyTurns:
        return self._ranks[self._rank(name) if len(self._ranks) > 1 else 0]
