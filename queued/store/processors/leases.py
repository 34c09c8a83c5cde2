"""Registers processors and their leases, fences their dispatch cycles, and removes dead ones."""

import json
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

from sqlalchemy import Double, bindparam, delete, insert, select, update

from queued.domain import execution
from queued.domain.batch import StatusChange
from queued.domain.execution import Outcome
from queued.domain.rules import Rules
from queued.errors import LeaseLost
from queued.reports.types import Problem
from queued.store.backends.base import Backend
from queued.store.expressions import clock, to_epoch, to_instant
from queued.store.horizons import Horizons
from queued.store.processors import reloads, snapshot
from queued.store.session import Session
from queued.store.statements import PROCESSOR
from queued.store.tables import (
    CURRENT_VERSION,
    flag,
    lanes,
    processors,
    q,
    turns,
)
from queued.store.tasks import lifecycle, trees
from queued.store.transaction import Transaction


class ProcessorInfo(NamedTuple):
    """Describes a processor, as it registers itself."""

    # Random, and kept beside the file lock: it is how a successor knows its predecessor's row.
    token: str
    name: str
    host: str
    pid: int
    workers: int
    categories: Sequence[str]
    slots: int = 0


class ProcessorRow(NamedTuple):
    """Describes a registered processor, with its lease."""

    id: int
    token: str
    name: str
    host: str
    pid: int
    workers: int
    categories: list[str]
    started: float
    renewed: float
    expires: float
    slots: int
    slots_in_use: int
    problems: list[Problem]


_MOST_PROBLEMS = 100
_LEASE = {
    "renewed": clock(),
    "expires": to_instant(to_epoch(clock()) + bindparam("lease", type_=Double)),
}
_DESCRIPTION: dict[str, Any] = {name: bindparam(name) for name in (*ProcessorInfo._fields, "rules")}
_REGISTER = insert(processors).values(
    **_DESCRIPTION, **_LEASE, started=clock(), version=CURRENT_VERSION
)
_FIRST_CYCLE = insert(turns).values(holder=PROCESSOR, number=0)
_RENEW = update(processors).where(processors.c.id == PROCESSOR).values(_LEASE)
_BEGIN_ANEW = (
    update(processors)
    .where(processors.c.id == PROCESSOR, processors.c.renewed > clock())
    .values(_LEASE)
)
_DESCRIBE = update(processors).where(processors.c.id == PROCESSOR).values(_DESCRIPTION)
_PUBLISH = (
    update(processors)
    .where(processors.c.id == PROCESSOR)
    .values(problems=bindparam("problems"), slots_in_use=bindparam("slots_in_use"))
)
_ALL = select(*(processors.c[name] for name in ProcessorRow._fields)).order_by(processors.c.id)
_RULES = select(processors.c.rules).where(processors.c.id == PROCESSOR)
_LOCK = (
    select(processors.c.rules, processors.c.expires)
    .where(processors.c.id == PROCESSOR)
    .with_for_update()
)
_CLAIMED = select(q.id).where(q.holder == PROCESSOR)
_FREE_LANES = delete(lanes).where(lanes.c.holder == PROCESSOR)
_UNREGISTER = delete(processors).where(processors.c.id == PROCESSOR)
_FENCE = delete(turns).where(turns.c.holder == PROCESSOR)


def register(session: Session, info: ProcessorInfo, rules: Rules, lease: float) -> int:
    """Register a processor with a lease of so many seconds, and return its id."""
    described = _described(info, rules)
    processor_id = session.backend.insert_row(session, _REGISTER, None, lease=lease, **described)
    assert processor_id is not None
    session.run(_FIRST_CYCLE, processor=processor_id)
    return processor_id


def describe(session: Session, processor_id: int, info: ProcessorInfo, rules: Rules) -> None:
    """Store a processor's new description and rules, after a reload."""
    session.run(_DESCRIBE, processor=processor_id, **_described(info, rules))


def renew(session: Session, processor_id: int, lease: float) -> bool:
    """Renew the lease. Returns False once another processor has taken over."""
    return bool(session.run(_RENEW, processor=processor_id, lease=lease))


def correct_lease(session: Session, other: ProcessorRow) -> bool:
    """Let a lease that a fast clock has dated begin now. False if it has been renewed meanwhile."""
    return bool(session.run(_BEGIN_ANEW, processor=other.id, lease=other.expires - other.renewed))


def publish(
    session: Session, processor_id: int, problems: Sequence[Problem], slots_in_use: int
) -> None:
    """Store what the reports say about a processor."""
    text = json.dumps([astuple(each) for each in problems[:_MOST_PROBLEMS]])
    session.run(_PUBLISH, processor=processor_id, problems=text, slots_in_use=slots_in_use)


def everyone(session: Session) -> list[ProcessorRow]:
    """List the registered processors, including those whose lease has expired."""
    found = (ProcessorRow(*row) for row in session.rows(_ALL))
    return [
        row._replace(
            categories=json.loads(str(row.categories)),
            slots=row.slots or 0,
            slots_in_use=row.slots_in_use or 0,
            problems=[Problem(*each) for each in json.loads(str(row.problems or []))],
            expires=max(row.expires, session.backend.lease_extended_until(row.id)),
        )
        for row in found
    ]


def rules_of(session: Session, processor: int) -> Rules | None:
    text = session.value(_RULES, processor=processor)
    return Rules.from_json(text) if text else None


def remove(
    session: Session, backend: Backend, processor: int, why: str, *, only_if_expired: bool = False
) -> list[StatusChange] | None:
    """Fence a processor off, and interrupt what it had claimed. None if it was left alone."""
    rules = unregister(session, processor, only_if_expired=only_if_expired)
    if rules is None:
        return None
    # By its own rules: ours may not know that one of its services must run at most once.
    transaction = Transaction(session, backend, rules, session.now())
    ids = claimed_by(session, processor)
    changes = interrupt(transaction, processor, ids, execution.interrupted(why))
    session.run(_FREE_LANES, processor=processor)
    return changes


def unregister(session: Session, processor: int, *, only_if_expired: bool) -> Rules | None:
    """Fence a processor off, and return its rules. None if it was left alone."""
    rules, expires = session.row(_LOCK, processor=processor) or (None, 0)
    now = session.now()
    # An extension is read after the clock: one that was made in time is then certain to be seen.
    expires = max(expires, session.backend.lease_extended_until(processor))
    if rules is None or (only_if_expired and expires > now):
        return None
    session.backend.forget_lease_extension(processor)
    session.run(_FENCE, processor=processor)
    session.run(_UNREGISTER, processor=processor)
    reloads.forget(session, processor)
    return Rules.from_json(rules)


def claimed_by(session: Session, processor: int) -> list[int]:
    return session.values(_CLAIMED, processor=processor)


def interrupt(
    transaction: Transaction, processor: int, ids: Sequence[int], outcome: Outcome
) -> list[StatusChange]:
    """End the starts of those of the tasks that a removed processor still holds."""
    trees.lock_trees_of(transaction.session, ids)
    claimed = [task for task in lifecycle.load(transaction, ids) if task.holder == processor]
    return lifecycle.end_starts(transaction, (lifecycle.Ending(task, outcome) for task in claimed))


def _described(info: ProcessorInfo, rules: Rules) -> dict[str, object]:
    categories = json.dumps(list(info.categories))
    return info._asdict() | {"categories": categories, "rules": rules.to_json()}


_OPEN = update(turns).where(turns.c.holder == PROCESSOR).values(number=bindparam("number"))
_TO_STOP = select(q.id, q.holder).where(flag(q.stopping))
_LAST = select(turns.c.number).where(turns.c.holder == PROCESSOR).with_for_update()

_TAKEN_OVER = (
    "this processor's lease ran out and another took over; its running tasks will run again"
)


def open_cycle(
    session: Session, processor_id: int, number: int, horizons: Horizons
) -> snapshot.QueueSnapshot:
    """Fence a dispatch cycle: lock the processor's row in `queue_turns`, or raise LeaseLost.

    A takeover deletes that row, so no write of the cycle can come after a takeover.
    """
    given = {"processor": processor_id, "number": number, **horizons.firsts}
    if row := session.backend.update_own_row(session, _OPEN, snapshot.COLUMNS, **given):
        return snapshot.first_of_cycle(row, horizons)
    raise LeaseLost(_TAKEN_OVER)


def last_committed(session: Session, processor_id: int) -> int:
    """Return the number of the last cycle that committed, waiting for a commit under way."""
    if row := session.row(_LAST, processor=processor_id):
        return int(row[0])
    raise LeaseLost(_TAKEN_OVER)


def to_stop(session: Session, processor_id: int) -> set[int]:
    """List this processor's running tasks that have been cancelled."""
    return {task_id for task_id, holder in session.rows(_TO_STOP) if holder == processor_id}
