"""Cancelling tasks on request."""

from collections.abc import Sequence

from sqlalchemy import select

from queued.store.constructs import among, listed, word
from queued.store.control import Action, Effect
from queued.store.tables import HOLDING, UNFINISHED, q
from queued.store.transitions import State, Transitions

_HOLDERS = select(q.id, q.run_category).where(among(q.run_category, "categories"), HOLDING)


def _cancel(changes: Transitions, selected: Sequence[State], write: bool) -> Effect:
    states = {s.id: s for s in (*selected, *changes.open_descendants(selected, holding=True))}
    held = {state.run_category for state in states.values() if state.holds}
    holders = changes.session.rows(_HOLDERS, categories=listed(held))
    still_held = {category for task_id, category in holders if task_id not in states}
    if write:
        changes.cancel(list(states.values()), "cancelled on request")
    running = [state.id for state in states.values() if state.running and not state.final]
    return Effect(list(states), running, held - still_held)


CANCEL = Action(UNFINISHED | (q.status == word("Error")), _cancel)
