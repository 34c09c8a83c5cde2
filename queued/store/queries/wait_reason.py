"""Explains why a task is not running.

It reads what was stored: the task's wait, its category's block, and the processors' problems. With
none of those, the task waits for its turn, and the counts of other work say more.
"""

from collections import Counter
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import bindparam, literal_column, select

from queued.domain import waiting
from queued.domain.category_filter import CategoryFilter
from queued.domain.checkpoints import CALL, FOREVER, SIGNAL, SLEEP
from queued.domain.execution import WAITING
from queued.domain.rules import Rules
from queued.domain.task import is_final
from queued.formatting import replace_invalid, utc
from queued.parsing.patterns import after, matches
from queued.parsing.times import from_epoch
from queued.reports.types import Problem, WaitingFor
from queued.store.categories import blocks, fronts, lanes, pauses
from queued.store.expressions import in_list, json_list
from queued.store.processors import leases
from queued.store.processors.leases import ProcessorRow
from queued.store.session import Session
from queued.store.tables import q
from queued.store.tasks import trees

_MOST_COUNTED = 10_000
_MOST_OUTRANKING = 1000


class _Task(NamedTuple):
    """Holds the columns that bear on why a task waits."""

    id: int
    model: str
    run_category: str
    status: str
    step: str | None
    run_at: float | None
    holder: int | None
    processor_id: str | None
    wait_reason: str | None
    wait_name: str | None
    run_alone: bool | None


_COLUMNS = select(*(q[name] for name in _Task._fields))
_ONE = _COLUMNS.where(q.id == bindparam("task", type_=q.id.type))
_CLAIMED = _COLUMNS.where(q.holder > literal_column("0"), q.run_category == bindparam("category"))
_RUNNING_IN = select(q.run_category).where(
    q.holder > literal_column("0"), in_list(q.run_category, "categories")
)


def waiting_for(session: Session, rules: Rules, task_id: int) -> WaitingFor | None:
    """Say what a task is waiting for. None if it is running or final."""
    row = session.row(_ONE, task=task_id)
    task = _Task(*row) if row else None
    if task is None or is_final(task.status, task.run_at):
        return None
    diagnosis = _WaitDiagnosis(session, rules, task)
    if task.holder is not None:
        return diagnosis.stalled() or diagnosis.dead_processor(task)
    return (
        diagnosis.own_state()
        or diagnosis.category()
        or diagnosis.stalled()
        or diagnosis.processor()
        or diagnosis.block()
        or diagnosis.backlog()
    )


class _WaitDiagnosis:
    """Looks for the reason in one place at a time. Each method returns None if it is not there."""

    def __init__(self, session: Session, rules: Rules, task: _Task) -> None:
        self.session = session
        self.rules = rules
        self.task = task
        # SQLite takes a name that is not UTF-8. This is what a processor will repair it to.
        self.name = replace_invalid(task.run_category)
        self.now = session.now()
        self.alive = {each.id: each for each in leases.everyone(session) if each.expires > self.now}
        self.patterns = rules.policy_in(task.model, self.name).processors
        self.serving = [
            each
            for each in self.alive.values()
            if any(matches(pattern, self.name) for pattern in each.categories or ["*"])
            and waiting.may_run_on(each.name, self.patterns)
        ]
        self.holder = fronts.holders_of(session, rules, [self.name]).get(self.name)

    def own_state(self) -> WaitingFor | None:
        task = self.task
        if task.step == WAITING:
            if (child := trees.unfinished_child(self.session, task.id)) is None:
                message = (
                    "its last child was deleted or ended with SQL; a processor will notice that, "
                    "or `queue retry` moves it on at once"
                )
                return WaitingFor("children", message)
            return WaitingFor("children", f"waiting for children, such as task {child}", child)
        if task.run_at is None or task.run_at <= self.now:
            return None
        if task.status == "Error":
            return _until("retry", "retry at", task.run_at)
        if task.wait_reason == waiting.DEBOUNCED:
            return _until("debounced", "waiting for further adds of its key until", task.run_at)
        if task.wait_reason == SLEEP:
            return _until(SLEEP, f'asleep in "{task.wait_name}" until', task.run_at)
        if task.wait_reason == CALL:
            child = trees.unfinished_child(self.session, task.id)
            which = f", which is at task {child}" if child else ""
            return WaitingFor(CALL, f'waiting for its call "{task.wait_name}"{which}', child)
        if task.wait_reason == SIGNAL:
            until = from_epoch(task.run_at) if task.run_at < FOREVER - 1 else None
            when = f" until {utc(until)}" if until else ""
            message = f'waiting for the signal "{task.wait_name}"{when}; `queue signal` sends it'
            return WaitingFor(SIGNAL, message, until=until, signal=task.wait_name)
        return _until("delayed", "not due until", task.run_at)

    def category(self) -> WaitingFor | None:
        """Look for a pause, a hold or a closed window, which need no processor's look."""
        if pattern := pauses.pattern_over(self.session, self.name):
            return WaitingFor.from_block(waiting.pause_block(pattern, self.task.id), self.task.id)
        if self.holder and self.holder.row.id != self.task.id:
            return WaitingFor.from_block(
                waiting.hold_block(self.holder, self.rules.on_error(self.name)), self.task.id
            )
        if (opens := self.rules.category(self.name).opens_at(self.now)) > self.now:
            return _until("window", "the window opens at", opens)
        return None

    def block(self) -> WaitingFor | None:
        found = blocks.current(self.session, (self.name, after(self.name)))
        block = found.get(self.name)
        # A processor that may run this task is alive, and only has yet to come to it.
        if block is None or (block.reason, block.task_id) == (waiting.NO_PROCESSOR, self.task.id):
            return None
        return WaitingFor.from_block(block, self.task.id)

    def stalled(self) -> WaitingFor | None:
        """Look for a refused task in the category, or a processor that can store nothing."""
        task = self.task
        for processor in self.alive.values():
            for problem in processor.problems:
                is_in_the_way = task.holder is None and problem.run_category == self.name
                if problem.kind == "task" and (problem.task_id == task.id or is_in_the_way):
                    other = None if problem.task_id == task.id else problem.task_id
                    return WaitingFor("stalled", _complaint(processor, problem), other)
        needed = self.serving if task.holder is None else [self.alive.get(task.holder)]
        complaint = self._common_complaint("database", list(filter(None, needed)))
        return WaitingFor("stalled", complaint) if complaint else None

    def processor(self) -> WaitingFor | None:
        if self.serving:
            return None
        if self.patterns:
            block = waiting.processor_block(self.task.id, self.task.model, self.patterns)
            return WaitingFor(block.reason, f"{block.message}; start one with that --name")
        message = "no live processor serves this category; start `queue processor`"
        return WaitingFor("no_processor", message)

    def backlog(self) -> WaitingFor:
        running = sorted(_Task(*row) for row in self.session.rows(_CLAIMED, category=self.name))
        if len(running) >= self.rules.category(self.name).concurrency:
            first = running[0]
            message = f"behind task {first.id}, which is running"
            return self.dead_processor(first) or WaitingFor("behind", message, first.id)
        ready = self.session.backend.read_ready(self.session, [self.name], 1)
        next_id = self.holder.row.id if self.holder else next(iter(ready), self.task).id
        ahead = None if next_id == self.task.id else next_id
        if complaint := self._common_complaint("worker", self.serving):
            return WaitingFor("no_worker", complaint)
        if ahead is not None:
            return WaitingFor("behind", f"behind task {ahead}, which is next in line", ahead)
        return self.capacity()

    def capacity(self) -> WaitingFor:
        """Say what the first task of a category waits for: a higher rank, its turn, or room."""
        total = sum(each.slots for each in self.serving)
        policy = self.rules.policy_in(self.task.model, self.name)
        is_shared = total > 0 and policy.shared and not self.task.run_alone
        room = total if is_shared else max(1, sum(each.workers for each in self.serving))
        if outranked := self._outranked(is_shared, room):
            return outranked
        rivals = self._waiting_categories()
        count = f"at least {rivals:,}" if rivals >= _MOST_COUNTED else f"{rivals:,}"
        turns = (
            f"first in its category, which takes turns with {count} others that have tasks ready"
        )
        if is_shared:
            in_use = f"{sum(each.slots_in_use for each in self.serving):,} of {total:,} are in use"
            place = turns if rivals > room else "next in line"
            message = f"{place}, and waiting for a slot in a shared worker; {in_use}"
            return WaitingFor("slot", message)
        if rivals > room:
            return WaitingFor("turn", turns)
        return WaitingFor("worker", "next in line, and waiting for a free worker")

    def _outranked(self, is_shared: bool, room: int) -> WaitingFor | None:
        """Look for higher ranks that wait for the same kind of worker, or keep them all busy."""
        rules = self.rules
        rank = rules.category(self.name).rank
        ready: dict[str, str] = {}
        blocked: set[str] = set()
        for low, high in self._open_spans(above_rank=rank):
            ready |= lanes.first_models(self.session, low, high, _MOST_OUTRANKING)
            blocked.update(blocks.current(self.session, (low, high)))
        policies = {name: rules.policy_in(ready[name], name) for name in ready}
        names = [name for name, policy in policies.items() if policy.shared == is_shared]
        if not names:
            return None
        holders = fronts.holders_of(self.session, rules, names)
        blocked.update(name for name, holder in holders.items() if not holder.can_start)
        blocked |= pauses.by_name(self.session, names)
        names = [name for name in names if name not in blocked]
        running = Counter(self.session.values(_RUNNING_IN, categories=json_list(names)))
        idle = [name for name in names if running[name] < rules.category(name).concurrency]
        if not idle and running.total() < room:
            return None
        first = max(idle or names, key=lambda name: rules.category(name).rank)
        theirs = f'such as "{first}" (rank {rules.category(first).rank})'
        return WaitingFor("rank", f"categories of a higher rank than {rank} go first, {theirs}")

    def _waiting_categories(self) -> int:
        """Count the other categories with ready tasks that compete for the same processors."""
        names: list[str] = []
        for low, high in self._open_spans(above_rank=self.rules.category(self.name).rank - 1):
            names += lanes.first_models(self.session, low, high, _MOST_COUNTED + 1)
        return min(len(names) - len(pauses.by_name(self.session, names)) - 1, _MOST_COUNTED)

    def _open_spans(self, above_rank: int) -> list[tuple[str, str]]:
        """Return the ranges of names that the task's processors may serve now, above a rank."""
        served = [pattern for each in self.serving for pattern in each.categories or ["*"]]
        names = CategoryFilter()
        names.refresh(served, self.rules, pauses.prefixes(self.session), self.now)
        return [
            span for rank, at in names.by_rank.items() if rank > above_rank for span in at.spans
        ]

    def _common_complaint(self, kind: str, among: list[ProcessorRow]) -> str | None:
        """Describe the first processor's problem of this kind, if each of them has one."""
        found = [next((p for p in e.problems if p.kind == kind), None) for e in among]
        if not found or found[0] is None or None in found:
            return None
        return _complaint(among[0], found[0])

    def dead_processor(self, claimed: _Task) -> WaitingFor | None:
        if claimed.holder in self.alive:
            return None
        message = (
            f'processor "{claimed.processor_id}" went silent while it ran task {claimed.id}; '
            "restart it, or start another to take over"
        )
        other = None if claimed.id == self.task.id else claimed.id
        return WaitingFor("dead_processor", message, other)


def _complaint(processor: ProcessorRow, problem: Problem) -> str:
    return f'processor "{processor.name}" {problem.message}'


def _until(reason: str, words: str, instant: float, task_id: int | None = None) -> WaitingFor:
    until = datetime.fromtimestamp(instant, UTC)
    return WaitingFor(reason, f"{words} {utc(until)}", task_id, until)
