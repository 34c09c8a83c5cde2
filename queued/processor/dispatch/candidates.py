"""Reads the tasks that could start next in the categories whose lanes we hold."""

from collections.abc import Collection, Mapping
from itertools import groupby, takewhile
from operator import attrgetter
from typing import NamedTuple

from queued.domain.execution import TaskRow
from queued.processor.dispatch.owned_lanes import Seats
from queued.store.categories import blocking, lanes
from queued.store.tasks import claiming
from queued.store.transaction import Transaction

# For each category, its first ready tasks, in the order in which they must run.
Candidates = dict[str, list[TaskRow]]


class Unlocked(NamedTuple):
    """Holds the candidates that nobody else has locked, and says what was left out."""

    candidates: Candidates
    met_lock: bool
    # The categories whose very first task is locked.
    locked: set[str]


def paused_by_name(transaction: Transaction, names: Collection[str]) -> set[str]:
    """Return those of the categories that are paused by name, and park their tasks."""
    paused = blocking.paused_by_name(transaction.session, names)
    _park(transaction, paused)
    return paused


def read_candidates(
    transaction: Transaction,
    seats: Seats,
    depths: Mapping[str, int],
    known: Candidates,
    processor_name: str,
    *,
    any_parked: bool,
) -> Candidates:
    """Read as many tasks per seat as `depths` says. In a held category, only the holder starts.

    The categories in `known` have been read already, and none of them is held.
    """
    session, rules = transaction.session, transaction.rules
    holders = blocking.blocking_tasks(session, rules, seats.keys() - known.keys())
    _park(transaction, [name for name, (_, can_start) in holders.items() if not can_start])
    unblocked = [name for name in seats if name not in holders]
    if any_parked:
        # A block that was lifted with SQL leaves tasks parked, and no later one may overtake them.
        blocking.unpark(session, unblocked)
    may_be_concurrent = unblocked if rules.has_concurrency else []
    concurrent = {name for name in may_be_concurrent if rules.category(name).concurrency > 1}
    exclusive = [name for name in unblocked if name not in concurrent]
    candidates = {name: known[name] for name in exclusive if known.get(name)}
    unread = [name for name in exclusive if name not in known]
    for depth in set(depths.values()):
        names = [name for name in unread if depths[name] == depth]
        candidates |= _read(transaction, names, depth, lock=False)
    if concurrent:
        # Other processors read these categories too, so each locks the rows that it reads.
        most = max(depths[name] * len(seats[name]) for name in concurrent)
        for name, rows in _read(transaction, list(concurrent), most, lock=True).items():
            candidates[name] = _without_trees_of_others(transaction, processor_name, name, rows)
    return candidates | {name: [row] for name, (row, can_start) in holders.items() if can_start}


def up_to_first_locked(transaction: Transaction, candidates: Candidates) -> Unlocked:
    """Lock the candidates, and cut each category's off at the first that another has locked."""
    every_row = [row for rows in candidates.values() for row in rows]
    available = claiming.lock_available(transaction.session, every_row)
    unlocked = {
        name: list(takewhile(lambda row: row.id in available, rows))
        for name, rows in candidates.items()
    }
    locked = {name for name, rows in candidates.items() if rows and not unlocked[name]}
    return Unlocked(unlocked, len(available) < len(every_row), locked)


def shared_tasks(transaction: Transaction, candidates: Candidates) -> set[int]:
    """Return the ids of the candidates that must run in a shared worker."""
    policy_for = transaction.rules.policy_for
    shared = [row for rows in candidates.values() for row in rows if policy_for(row).shared]
    tried = {row.id: row.trials_before or 0 for row in shared if row.number_of_trials}
    return {row.id for row in shared} - claiming.crashed_while_shared(transaction.session, tried)


def by_category(rows: list[TaskRow]) -> Candidates:
    """Group ready tasks, which the database returns one category after another."""
    return {name: list(group) for name, group in groupby(rows, attrgetter("run_category"))}


def _read(transaction: Transaction, names: list[str], depth: int, *, lock: bool) -> Candidates:
    if not names:
        return {}
    return by_category(transaction.backend.read_ready(transaction.session, names, depth, lock=lock))


def _park(transaction: Transaction, names: Collection[str]) -> None:
    if names and transaction.may_park:
        blocking.park(transaction.session, names)


def _without_trees_of_others(
    transaction: Transaction, processor_name: str, category: str, rows: list[TaskRow]
) -> list[TaskRow]:
    """Leave out the children whose parent ran on another processor that still has a seat."""
    places = {row.place for row in rows if row.place is not None}
    if not places:
        return rows
    others = set(lanes.seats(transaction.session, category).values()) - {processor_name}
    homes = lanes.processor_names(transaction.session, places) if others else {}
    return [row for row in rows if homes.get(row.place or 0) not in others]
