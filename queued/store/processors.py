"""Who is running, for how long yet, and what becomes of the tasks of those who are not."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import ClauseElement, Double, bindparam, delete, insert, select, update

from queued.model import trial
from queued.model.batch import StatusChange
from queued.model.rules import Rules
from queued.store import trees
from queued.store.backend import Backend
from queued.store.constructs import clock, sql_literal, to_epoch, to_instant, upsert
from queued.store.session import Session
from queued.store.statements import ME
from queued.store.tables import lanes, processors, q, settings, turns
from queued.store.transitions import Transaction


class ProcessorInfo(NamedTuple):
    # Random, and kept beside the file lock: it is how a successor knows its predecessor's row.
    token: str
    name: str
    host: str
    pid: int
    workers: int
    categories: Sequence[str]


class ProcessorRow(NamedTuple):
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


p = processors.c
_LEASE = {
    "renewed": clock(),
    "expires": to_instant(to_epoch(clock()) + bindparam("lease", type_=Double)),
}
_DESCRIPTION: dict[str, Any] = {name: bindparam(name) for name in (*ProcessorInfo._fields, "rules")}
_REGISTER = insert(processors).values(**_DESCRIPTION, **_LEASE, started=clock()).returning(p.id)
_FIRST_TURN = insert(turns).values(holder=ME, number=0)
_RENEW = update(processors).where(p.id == ME).values(_LEASE)
_DESCRIBE = update(processors).where(p.id == ME).values(_DESCRIPTION)
_ALL = select(*(p[name] for name in ProcessorRow._fields)).order_by(p.id)
_RULES = select(p.rules).where(p.id == ME)
_LOCK = select(p.rules, p.expires).where(p.id == ME).with_for_update()
_CLAIMED = select(q.id).where(q.holder == ME)
_REMOVE = [
    delete(lanes).where(lanes.c.holder == ME),
    delete(processors).where(p.id == ME),
]
_FENCE = delete(turns).where(turns.c.holder == ME)
_SHARED_RULES = select(settings.c.value).where(settings.c.name == sql_literal("rules"))


@cache
def _share_rules(is_postgres: bool) -> ClauseElement:
    rules = bindparam("rules", type_=settings.c.value.type)
    statement: ClauseElement = (
        upsert(is_postgres, settings)
        .values(name="rules", value=rules)
        .on_conflict_do_update(index_elements=["name"], set_={"value": rules})
    )
    return statement


def register(session: Session, identity: ProcessorInfo, rules: Rules, lease: float) -> int:
    me: int = session.value(_REGISTER, lease=lease, **_described(identity, rules))
    session.run(_FIRST_TURN, me=me)
    return me


def describe(session: Session, me: int, identity: ProcessorInfo, rules: Rules) -> None:
    session.run(_DESCRIBE, me=me, **_described(identity, rules))


def renew(session: Session, me: int, lease: float) -> bool:
    """False once another processor has taken over."""
    return bool(session.run(_RENEW, me=me, lease=lease))


def everyone(session: Session) -> list[ProcessorRow]:
    found = (ProcessorRow(*row) for row in session.rows(_ALL))
    return [row._replace(categories=json.loads(str(row.categories))) for row in found]


def rules_of(session: Session, processor: int) -> Rules | None:
    text = session.value(_RULES, me=processor)
    return Rules.from_json(text) if text else None


def share_rules(session: Session, rules: Rules) -> None:
    """For clients, which know neither the services nor, perhaps, the configuration."""
    session.run(_share_rules(session.is_postgres), rules=rules.to_json())


def shared_rules(session: Session) -> Rules:
    text = session.value(_SHARED_RULES)
    return Rules.from_json(text) if text else Rules()


def remove(
    session: Session, backend: Backend, processor: int, why: str, *, only_if_expired: bool = False
) -> list[StatusChange] | None:
    """Fence a processor off, and interrupt what it had claimed. None if it was left alone."""
    rules, expires = session.row(_LOCK, me=processor) or (None, 0)
    now = session.now()
    if rules is None or (only_if_expired and expires > now):
        return None
    session.run(_FENCE, me=processor)
    # By its own rules: ours may not know that one of its services must run at most once.
    changes = Transaction(session, backend, Rules.from_json(rules), now)
    ids = session.values(_CLAIMED, me=processor)
    trees.lock_trees_of(session, ids)
    changes.close([s for s in changes.load(ids) if s.holder == processor], trial.interrupted(why))
    for statement in _REMOVE:
        session.run(statement, me=processor)
    return changes.endings


def _described(identity: ProcessorInfo, rules: Rules) -> dict[str, object]:
    categories = json.dumps(list(identity.categories))
    return identity._asdict() | {"categories": categories, "rules": rules.to_json()}
