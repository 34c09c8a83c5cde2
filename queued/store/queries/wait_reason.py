"""Explains why a task is not running."""

from collections import Counter
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import bindparam, literal_column, select

from queued.domain.execution import WAITING
from queued.domain.rules import Rules
from queued.domain.task import is_final
from queued.formatting import replace_invalid, utc
from queued.parsing.patterns import matches, open_spans
from queued.reports.types import END_OF_BLOCK, Problem, WaitingFor
from queued.store.categories import blocking, lanes, unknown_services
from queued.store.expressions import in_list, json_list
from queued.store.processors import leases, problems
from queued.store.processors.leases import ProcessorRow
from queued.store.queries.limit_reason import limit_waits
from queued.store.queries.sharing import Sharing, sharing_of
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
    created: float
    due: float | None
    number_of_trials: int
    claim: int | None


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
        or diagnosis.unknown_service()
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
        self.serving = [
            each
            for each in self.alive.values()
            if any(matches(pattern, self.name) for pattern in each.categories or ["*"])
        ]
        self.problems = problems.read(session, self.alive)
        blockers = blocking.blocking_tasks(session, rules, [self.name])
        self.blocker = blockers[self.name][0] if blockers else None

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
        if (task.claim or 0) < 0:
            return _until("debounced", "waiting for further adds of its key until", task.run_at)
        return _until("delayed", "not due until", task.run_at)

    def category(self) -> WaitingFor | None:
        if pattern := blocking.pause_over(self.session, self.name):
            return WaitingFor("paused", f'"{pattern}" is paused; `queue resume` lifts that')
        if self.blocker and self.blocker.id != self.task.id:
            return self._held_by(_Task(*self.session.rows(_ONE, task=self.blocker.id)[0]))
        if (opens := self.rules.category(self.name).opens_at(self.now)) > self.now:
            return _until("window", "the window opens at", opens)
        return None

    def _held_by(self, blocker: _Task) -> WaitingFor:
        on_error = self.rules.on_error(self.name)
        words = f"held by task {blocker.id}, until that {END_OF_BLOCK[on_error]}"
        if on_error == "wait" and blocker.run_at:
            return _until("held", f"{words}; its next trial is at", blocker.run_at, blocker.id)
        return WaitingFor("held", words, blocker.id)

    def stalled(self) -> WaitingFor | None:
        """Look for a refused task in the category, or a processor that can store nothing."""
        task = self.task
        for processor in self.alive.values():
            for problem in self.problems[processor.id]:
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
        message = "no live processor serves this category; start `queue processor`"
        return WaitingFor("no_processor", message)

    def unknown_service(self) -> WaitingFor | None:
        task = self.task
        if (wait := unknown_services.read(self.session).get(task.model)) is None:
            return None
        ends_at = wait.ends_at(task.due or task.created, task.number_of_trials)
        theirs = (leases.rules_of(self.session, each.id) for each in self.serving)
        if ends_at <= self.now or any(rules and task.model in rules.services for rules in theirs):
            return None
        words = f'no processor knows "{task.model}" yet; it waits for one until'
        return _until("unknown_service", words, ends_at)

    def backlog(self) -> WaitingFor:
        running = sorted(_Task(*row) for row in self.session.rows(_CLAIMED, category=self.name))
        if len(running) >= self.rules.category(self.name).concurrency:
            first = running[0]
            message = f"behind task {first.id}, which is running"
            return self.dead_processor(first) or WaitingFor("behind", message, first.id)
        ready = self.session.backend.read_ready(self.session, [self.name], 1, lock=False)
        next_task = self.blocker or next(iter(ready), self.task)
        ahead = None if next_task.id == self.task.id else next_task.id
        waits = limit_waits(self.session, self.rules, {self.name: next_task.model}, self.now)
        if wait := waits.get(self.name):
            if wait.until is None:
                return WaitingFor(wait.reason, wait.words, ahead)
            return _until(wait.reason, wait.words, wait.until, ahead)
        if complaint := self._common_complaint("worker", self.serving):
            return WaitingFor("no_worker", complaint)
        if ahead is not None:
            return WaitingFor("behind", f"behind task {ahead}, which is next in line", ahead)
        return self.capacity()

    def capacity(self) -> WaitingFor:
        """Say what the first task of a category waits for: a higher rank, its turn, or room."""
        slots = problems.read_slots(self.session, (each.id for each in self.serving)).values()
        total = sum(each.total for each in slots)
        is_shared = total > 0 and sharing_of(self.session, self.rules, self.task.id) is Sharing.YES
        room = total if is_shared else max(1, sum(each.workers for each in self.serving))
        if outranked := self._outranked(is_shared, room):
            return outranked
        rivals = self._waiting_categories()
        count = f"at least {rivals:,}" if rivals >= _MOST_COUNTED else f"{rivals:,}"
        turns = (
            f"first in its category, which takes turns with {count} others that have tasks ready"
        )
        if is_shared:
            in_use = f"{sum(each.in_use for each in slots):,} of {total:,} are in use"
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
        for low, high in self._open_spans(above_rank=rank):
            ready |= lanes.first_models(self.session, low, high, _MOST_OUTRANKING)
        policies = {name: rules.policy_in(ready[name], name) for name in ready}
        names = [name for name, policy in policies.items() if policy.shared == is_shared]
        if not names:
            return None
        holders = blocking.blocking_tasks(self.session, rules, names)
        blocked = {name for name, (_, can_start) in holders.items() if not can_start}
        blocked |= blocking.paused_by_name(self.session, names)
        blocked.update(limit_waits(self.session, rules, {n: ready[n] for n in names}, self.now))
        names = [name for name in names if name not in blocked]
        running = Counter(self.session.values(_RUNNING_IN, categories=json_list(names)))
        waiting = [name for name in names if running[name] < rules.category(name).concurrency]
        if not waiting and running.total() < room:
            return None
        first = max(waiting or names, key=lambda name: rules.category(name).rank)
        theirs = f'such as "{first}" (rank {rules.category(first).rank})'
        return WaitingFor("rank", f"categories of a higher rank than {rank} go first, {theirs}")

    def _waiting_categories(self) -> int:
        """Count the other categories with ready tasks that compete for the same processors."""
        count = 0
        for low, high in self._open_spans(above_rank=self.rules.category(self.name).rank - 1):
            count += lanes.count_ready_categories(self.session, low, high, _MOST_COUNTED + 1)
        return min(count - 1, _MOST_COUNTED)

    def _open_spans(self, above_rank: int) -> list[tuple[str, str]]:
        """Return the ranges of names that the task's processors may serve now, above a rank."""
        patterns = {pattern for each in self.serving for pattern in each.categories or ["*"]}
        paused = blocking.paused_prefixes(self.session)

        def is_open(name: str) -> bool:
            category = self.rules.category(name)
            is_served = any(matches(pattern, name) for pattern in patterns)
            is_paused = any(matches(pattern, name) for pattern in paused)
            is_in_window = category.opens_at(self.now) <= self.now
            return is_served and not is_paused and is_in_window and category.rank > above_rank

        return list(open_spans([*patterns, *paused, *self.rules.categories], is_open))

    def _common_complaint(self, kind: str, among: list[ProcessorRow]) -> str | None:
        """Describe the first processor's problem of this kind, if each of them has one."""
        found = [next((p for p in self.problems[e.id] if p.kind == kind), None) for e in among]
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
