"""Cancelling tasks on request."""

from collections.abc import Sequence

from sqlalchemy import select

from queued.store.constructs import in_list, json_list, sql_literal
from queued.store.control import BulkOperation, BulkResult
from queued.store.tables import HOLDING, UNFINISHED, q
from queued.store.transitions import LockedTask, Transaction

_HOLDERS = select(q.id, q.run_category).where(in_list(q.run_category, "categories"), HOLDING)


def _cancel(changes: Transaction, selected: Sequence[LockedTask], write: bool) -> BulkResult:
    states = {s.id: s for s in (*selected, *changes.open_descendants(selected, holding=True))}
    held = {state.run_category for state in states.values() if state.holds}
    holders = changes.session.rows(_HOLDERS, categories=json_list(held))
    still_held = {category for task_id, category in holders if task_id not in states}
    if write:
        changes.cancel(list(states.values()), "cancelled on request")
    running = [state.id for state in states.values() if state.running and not state.final]
    return BulkResult(list(states), running, held - still_held)


CANCEL = BulkOperation(UNFINISHED | (q.status == sql_literal("Error")), _cancel)
