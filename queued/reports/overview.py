"""Summarises the categories' counts as the lines and notes of `queue status`."""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from math import inf
from operator import add
from typing import Literal, NamedTuple

from queued.domain.rules import Rules
from queued.domain.task import Status
from queued.domain.waiting import Block
from queued.parsing.patterns import exactly, family_prefix, is_prefix, matches, stem
from queued.parsing.times import from_epoch
from queued.reports.types import CategoryStatus, Problem, ProcessorStatus, WaitingFor

Grouping = bool | Literal["configured"]

# More categories than this with one prefix become one line.
MAX_UNFOLDED = 10
MAX_LINES = 100
_BACKLOG = 5
_PROBLEMS_SHOWN = 3
# The label of the categories that no pattern in the configuration matches.
OTHER = "other"

# Up to the first colon, else up to the first digit.
_STEM = re.compile(r"[^:]*:|\D*")


class CategoryCounts(NamedTuple):
    """Holds the number of tasks in each status, for one category or for a group of them."""

    name: str
    pending: int = 0
    processing: int = 0
    complete: int = 0
    error: int = 0
    cancelled: int = 0
    # The tasks that wait and are due, and since when the first of them has been.
    due: int = 0
    due_since: float | None = None
    # A group has only finished tasks, and is named by its prefix. These are its number of
    # categories, and the `[categories]` entry that applies to them.
    members: int = 0
    pattern: str | None = None


def merged(counts: Iterable[CategoryCounts]) -> list[CategoryCounts]:
    """Add up the counts of each category that is listed more than once."""
    by_name: dict[tuple[str, str | None], CategoryCounts] = {}
    for each in counts:
        if earlier := by_name.get((each.name, each.pattern)):
            sums = map(add, earlier[1:7], each[1:7])
            due_since = min(filter(None, (earlier.due_since, each.due_since)), default=None)
            each = CategoryCounts._make((each.name, *sums, due_since, 0, None))
        by_name[each.name, each.pattern] = each
    return list(by_name.values())


@dataclass
class Overview:
    """Groups categories into lines, and points out what keeps tasks from running."""

    rules: Rules
    now: float
    pauses: Sequence[str]
    # The id of the task that holds each held category, and the stored block of any other.
    holders: Mapping[str, int]
    blocks: Mapping[str, Block]
    # The categories that are running a task.
    running: Set[str] = frozenset()

    def __post_init__(self) -> None:
        self._paused_names = {stem(each) for each in self.pauses if not is_prefix(each)}
        self._paused_prefixes = tuple(stem(each) for each in self.pauses if is_prefix(each))
        self._closed = {
            pattern: opens
            for pattern in self.rules.categories
            for name in [pattern if is_prefix(pattern) else stem(pattern)]
            if (opens := self.rules.category(name).opens_at(self.now)) > self.now
        }

    def lines(
        self, categories: Sequence[CategoryCounts], within: str | None, fold: Grouping
    ) -> list[CategoryStatus]:
        if fold == "configured":
            by_pattern: dict[str, list[CategoryCounts]] = defaultdict(list)
            for category in categories:
                pattern = category.pattern or self.rules.category(category.name).pattern
                by_pattern[pattern or OTHER].append(category)
            groups = list(by_pattern.items())
        else:
            groups = _folded(categories, within) if fold else [(c.name, [c]) for c in categories]
        return [self._line(name, group) for name, group in sorted(groups, key=lambda g: g[0])]

    def warnings(
        self, processors: Sequence[ProcessorStatus], problems: Sequence[Problem]
    ) -> list[str]:
        """Return the notes for the operator that need no count of the tasks."""
        alive = [processor for processor in processors if processor.alive]
        notes = [
            f'Processor "{processor.name}" has gone silent; restart it, or start another.'
            for processor in processors
            if not processor.alive
        ]
        complaints = [each for processor in alive for each in processor.complaints()]
        notes += [each[0].upper() + each[1:] for each in (*complaints, *described(problems))]
        retrying = {name for name in self.holders if self.rules.on_error(name) == "wait"}
        if retrying:
            notes.append(
                f"Held until a failed task's retries are over: {_some(retrying)}. "
                "`queue errors` shows why it failed; `queue retry` tries it again at once."
            )
        if held := self.holders.keys() - retrying:
            notes.append(
                f"Held by a task that failed, snoozed or waits: {_some(held)}. "
                "`queue show` of a task in the category names it; `queue retry` of a failed one, "
                "or `queue cancel`, unblocks the category."
            )
        if first := self._first_to_end(self.blocks):
            example = "for example, " if len(self.blocks) > 1 else ""
            notes.append(f"Waiting: {_some(set(self.blocks))}; {example}{first.message}.")
        return notes

    def advice(
        self,
        categories: Sequence[CategoryCounts],
        processors: Sequence[ProcessorStatus],
        *,
        complete: bool,
    ) -> list[str]:
        """Return the other notes. `complete` says whether all categories are given."""
        alive, notes = [processor for processor in processors if processor.alive], []
        patterns = {pattern for processor in alive for pattern in processor.categories or ["*"]}
        active = [c for c in categories if (c.due or c.processing) and not self._is_blocked(c.name)]
        unserved = set() if "*" in patterns else {c.name for c in active if c.due}
        for pattern in patterns:
            unserved = {name for name in unserved if not matches(pattern, name)}
        if unserved:
            notes.append(f"No live processor serves {_some(unserved)}; start `queue processor`.")
        can_advise = complete and not any(processor.problems for processor in alive)
        workers = sum(processor.workers for processor in alive) if can_advise else 0
        return notes + self._idle_workers([c for c in active if c.name not in unserved], workers)

    def _idle_workers(self, active: Sequence[CategoryCounts], workers: int) -> list[str]:
        if not 0 < len(active) < workers:
            return []
        concurrency = {
            category.name: self.rules.category(category.name).concurrency for category in active
        }
        idle = workers - sum(min(concurrency[c.name], c.due + c.processing) for c in active)
        longest = max(active, key=lambda category: category.due * (concurrency[category.name] == 1))
        if idle < 1 or longest.due < _BACKLOG or concurrency[longest.name] > 1:
            return []
        return [
            f'{longest.due:,} tasks wait in "{longest.name}", which runs one at a time, while '
            f"{idle} of {workers} workers are idle. Spread them over several categories, or set "
            "concurrency if their order does not matter."
        ]

    def _is_paused(self, name: str) -> bool:
        return name in self._paused_names or name.startswith(self._paused_prefixes)

    def _opens_at(self, name: str) -> float | None:
        return self._closed.get(self.rules.category(name).pattern or "")

    def _is_blocked(self, name: str) -> bool:
        closed = self._closed and self._opens_at(name)
        return name in self.holders or name in self.blocks or self._is_paused(name) or bool(closed)

    def _is_runnable(self, category: CategoryCounts) -> bool:
        name = category.name
        return name in self.running or bool(category.due and not self._is_blocked(name))

    def _line(self, label: str, group: Sequence[CategoryCounts]) -> CategoryStatus:
        names, *counts, _, due_since, members, _ = zip(*group, strict=True)
        size = _size(group) if any(members) else len(names)
        paused = sum(map(self._is_paused, names)) if self.pauses else 0
        oldest = min(filter(None, due_since), default=None)
        openings = filter(None, map(self._opens_at, names)) if self._closed else ()
        blocked = self.blocks.keys() & names
        return CategoryStatus(
            run_category=label,
            categories=size,
            counts={str(status): sum(each) for status, each in zip(Status, counts, strict=True)},
            oldest_wait=None if oldest is None else max(0.0, self.now - oldest),
            paused=size if paused == len(names) else paused,
            held=len(self.holders.keys() & names),
            opens_at=from_epoch(min(openings, default=None)),
            held_by=min(map(self.holders.__getitem__, self.holders.keys() & names), default=None),
            blocked=len(blocked),
            blocked_by=self._first_to_end(blocked),
            runnable=sum(map(self._is_runnable, group)),
        )

    def _first_to_end(self, names: Iterable[str]) -> WaitingFor | None:
        blocks = (self.blocks[name] for name in sorted(names))
        first = min(blocks, key=lambda block: block.until or inf, default=None)
        return first and WaitingFor.from_block(first)


def described(problems: Sequence[Problem]) -> list[str]:
    """Return the messages of the first few problems of each kind."""
    found = []
    for kind in dict.fromkeys(each.kind for each in problems):
        messages = [each.message for each in problems if each.kind == kind]
        found += messages[:_PROBLEMS_SHOWN]
        if more := messages[_PROBLEMS_SHOWN:]:
            found.append(f"at least {len(more):,} more are {kind}")
    return found


def _size(line: Sequence[CategoryCounts]) -> int:
    """Count the categories of a line with groups. One of a group's family is taken to be in it."""
    families = {each.name[:-1] for each in line if each.members}
    singles = [each.name for each in line if not each.members]
    outside = sum(family_prefix(name) not in families for name in singles)
    return max(len(singles), outside + sum(each.members for each in line))


def _folded(
    categories: Sequence[CategoryCounts], within: str | None
) -> list[tuple[str, list[CategoryCounts]]]:
    """Group the categories that share a prefix, to keep the number of lines small."""
    prefix = stem(within or "")
    by_prefix: dict[str, list[CategoryCounts]] = defaultdict(list)
    for category in categories:
        name = category.name[:-1] if category.members else category.name
        found = _STEM.match(name, len(prefix))
        by_prefix[name[: found.end()] if found else prefix].append(category)
    groups: list[tuple[str, list[CategoryCounts]]] = []
    rest: list[CategoryCounts] = []
    for stem_text, members in by_prefix.items():
        if len(members) <= MAX_UNFOLDED and not any(each.members for each in members):
            groups += [(category.name, [category]) for category in members]
        elif stem_text == prefix:
            rest += members
        else:
            groups.append((f"{exactly(stem_text)}*", members))
    # Names with nothing in common, such as UUIDs: the busiest keep their lines.
    if len(groups) > MAX_LINES:
        groups.sort(key=lambda group: -sum(c.pending + c.processing + c.error for c in group[1]))
        rest += [category for _, group in groups[MAX_LINES - 1 :] for category in group]
        del groups[MAX_LINES - 1 :]
    return [*groups, (f"{exactly(prefix)}*", rest)] if rest else groups


def _some(names: set[str]) -> str:
    shown = ", ".join(f'"{name}"' for name in heapq.nsmallest(3, names))
    return f"{shown} and {len(names) - 3:,} more" if len(names) > 3 else shown
