"""Lists the removed processors that still hold tasks, which the database refused to interrupt.

The lanes of each stay taken until those tasks have been dealt with.
"""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import bindparam, delete, insert, not_, select

from queued.domain.rules import Rules
from queued.store.expressions import in_list, json_list
from queued.store.session import Session
from queued.store.statements import PROCESSOR
from queued.store.tables import lanes, orphans

_ADD = insert(orphans).values(holder=PROCESSOR, why=bindparam("why"), rules=bindparam("rules"))
_ALL = select(orphans)
_FORGET = delete(orphans).where(orphans.c.holder == PROCESSOR)
_RELEASE = delete(lanes).where(
    lanes.c.holder == PROCESSOR, not_(in_list(lanes.c.run_category, "categories"))
)


class Orphans(NamedTuple):
    """Names a removed processor, with why it was removed and the rules that its tasks go by."""

    processor_id: int
    why: str
    rules: Rules


def add(session: Session, left: Orphans) -> None:
    session.run(_ADD, processor=left.processor_id, why=left.why, rules=left.rules.to_json())


def everyone(session: Session) -> list[Orphans]:
    return [Orphans(id_, why, Rules.from_json(rules)) for id_, why, rules in session.rows(_ALL)]


def release(session: Session, processor_id: int, *, but: Collection[str]) -> bool:
    """Free the processor's lanes, but those of some categories. Return whether any was freed."""
    if not but:
        session.run(_FORGET, processor=processor_id)
    return bool(session.run(_RELEASE, processor=processor_id, categories=json_list(but)))
