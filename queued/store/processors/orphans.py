"""Lists the removed processors that still hold tasks, which the database refused to interrupt.

Each is a row of `queue_settings`. Its lanes stay taken until those tasks have been dealt with.
"""

import json
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import delete, not_

from queued.domain.rules import Rules
from queued.store import key_values
from queued.store.expressions import in_list, json_list
from queued.store.session import Session
from queued.store.statements import PROCESSOR
from queued.store.tables import lanes

_PREFIX = "orphans:"

_RELEASE = delete(lanes).where(
    lanes.c.holder == PROCESSOR, not_(in_list(lanes.c.run_category, "categories"))
)


class Orphans(NamedTuple):
    """Names a removed processor, with why it was removed and the rules that its tasks go by."""

    processor_id: int
    why: str
    rules: Rules


def add(session: Session, orphans: Orphans) -> None:
    text = json.dumps([orphans.processor_id, orphans.why, orphans.rules.to_json()])
    key_values.write(session, f"{_PREFIX}{orphans.processor_id}", text)


def everyone(session: Session) -> list[Orphans]:
    stored = map(json.loads, key_values.read_prefixed(session, _PREFIX))
    return [
        Orphans(processor_id, why, Rules.from_json(rules)) for processor_id, why, rules in stored
    ]


def release(session: Session, processor_id: int, *, but: Collection[str]) -> bool:
    """Free the processor's lanes, but those of some categories. Return whether any was freed."""
    if not but:
        key_values.remove(session, f"{_PREFIX}{processor_id}")
    return bool(session.run(_RELEASE, processor=processor_id, categories=json_list(but)))
