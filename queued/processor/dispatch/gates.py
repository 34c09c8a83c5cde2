"""Asks whether the first tasks of some categories may start. `domain/waiting.py` decides.

To add a reason to wait, write its decision there, and add a gate for it to `GATES`. The block is
then stored, ends when it says, and shows in `queue show`, `queue status` and the dashboard.

Limits are asked later, by the `Limiter`, because their answer depends on what else starts.
"""

from collections.abc import Callable

from queued.domain import waiting
from queued.domain.execution import TaskRow
from queued.domain.waiting import Block
from queued.parsing.patterns import entry_for
from queued.processor.dispatch.cycle import Cycle
from queued.store.categories import pauses, unknown_services
from queued.store.categories.fronts import Fronts, Rows
from queued.store.tasks import claiming

# It admits a task with None, or says why the task and all behind it must wait.
Decision = Callable[[TaskRow], Block | None]
# It reads what it must know about these fronts. It returns None if it would admit every task.
Gate = Callable[[Cycle, Fronts], Decision | None]


def _paused(cycle: Cycle, fronts: Fronts) -> Decision | None:
    """Refuse the categories that are paused by name. The search itself passes a paused prefix."""
    names = pauses.by_name(cycle.transaction.session, fronts.rows) if cycle.snapshot.paused else ()
    if not names:
        return None
    return lambda row: (
        waiting.pause_block(row.run_category, row.id) if row.run_category in names else None
    )


def _held(cycle: Cycle, fronts: Fronts) -> Decision | None:
    """Refuse all but the holder in a held category."""

    def decide(row: TaskRow) -> Block | None:
        holder = fronts.holders.get(row.run_category)
        # `admit` has put the holders that can start in place of the front.
        if holder is None or holder.can_start:
            return None
        return waiting.hold_block(holder, cycle.transaction.rules.on_error(row.run_category))

    return decide if fronts.holders else None


def _unknown_service(cycle: Cycle, fronts: Fronts) -> Decision | None:
    """Apply `unknown_service_wait`. A waiting task is not changed, so it keeps its place."""
    settings, now = cycle.request.settings, cycle.transaction.now
    seconds = settings.processor.unknown_service_wait or 0
    models = seconds and {row.model for rows in fronts.rows.values() for row in rows}
    missing = {model for model in models or () if entry_for(settings.models, model) is None}
    if not missing:
        return None
    unknown = unknown_services.note(cycle.transaction.session, missing, seconds, now)
    return lambda row: (
        waiting.unknown_service_block(row, unknown[row.model], now)
        if row.model in unknown
        else None
    )


def _other_processor(cycle: Cycle, fronts: Fronts) -> Decision | None:
    """Leave the tasks of a service with `processors` to a processor that has such a name."""
    settings = cycle.request.settings

    def decide(row: TaskRow) -> Block | None:
        patterns = settings.rules.policy_for(row).processors
        if waiting.may_run_on(settings.name, patterns):
            return None
        return waiting.processor_block(row.id, row.model, patterns)

    return decide if settings.rules.has_named_processors and not settings.stands_for_all else None


def _locked(cycle: Cycle, fronts: Fronts) -> Decision | None:
    """After a conflict, lock the tasks, and refuse those that another transaction has locked."""
    if not cycle.contention.skip_locked:
        return None
    ids = {row.id for rows in fronts.rows.values() for row in rows}
    locked = ids - claiming.lock_available(cycle.transaction.session, ids)
    if not locked:
        return None
    cycle.contention.note_conflict()
    return lambda row: waiting.lock_block(row.id) if row.id in locked else None


GATES: list[Gate] = [_paused, _held, _unknown_service, _other_processor, _locked]


def admit(cycle: Cycle, fronts: Fronts) -> tuple[Rows, dict[str, Block]]:
    """Cut each front off at the first task that a gate refuses.

    It returns the fronts that have a task left, and the block of each of the others.
    """
    rows = {name: front for name, front in fronts.rows.items() if front}
    rows |= {n: [each.row, *each.followers] for n, each in fronts.holders.items() if each.can_start}
    blocks: dict[str, Block] = {}
    for gate in GATES:
        decide = gate(cycle, Fronts(rows, fronts.holders)) if rows else None
        for name, front in list(rows.items()) if decide else ():
            count, block = cut(front, decide)
            if count:
                rows[name] = front[:count]
            elif block:
                blocks[name] = block
                del rows[name]
    return rows, blocks


def cut(front: list[TaskRow], decide: Decision | None) -> tuple[int, Block | None]:
    """Count the tasks before the first that is refused, and return that one's block."""
    for count, row in enumerate(front):
        if decide and (block := decide(row)):
            return count, block
    return len(front), None
