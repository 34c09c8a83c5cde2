"""Stores what processors publish for the reports: their problems, and their use of slots.

Each processor's are one row of `queue_settings`, so they need no upgrade of the tables, and older
releases pass them by.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from queued.reports.types import Problem
from queued.store import key_values
from queued.store.session import Session

MOST_PUBLISHED = 100


class Slots(NamedTuple):
    """Says how many shared tasks a processor is running, and how many it may run."""

    in_use: int = 0
    total: int = 0


_NO_SLOTS = Slots()


def publish(
    session: Session, processor_id: int, problems: Sequence[Problem], slots: Slots = _NO_SLOTS
) -> None:
    """Replace all that a processor has published."""
    if problems or any(slots):
        listed = [asdict(problem) for problem in problems[:MOST_PUBLISHED]]
        text = json.dumps({"problems": listed, "slots": slots})
        key_values.write(session, _key(processor_id), text)
    else:
        key_values.remove(session, _key(processor_id))


def read(session: Session, processor_ids: Iterable[int]) -> dict[int, list[Problem]]:
    """Return the problems of each of these processors."""
    published = _read(session, processor_ids)
    return {id_: _decode(each.get("problems", [])) for id_, each in published.items()}


def read_slots(session: Session, processor_ids: Iterable[int]) -> dict[int, Slots]:
    """Return the slots of each of these processors."""
    published = _read(session, processor_ids)
    return {id_: Slots(*each.get("slots", ())) for id_, each in published.items()}


def _read(session: Session, processor_ids: Iterable[int]) -> dict[int, dict[str, Any]]:
    keys = {processor_id: _key(processor_id) for processor_id in processor_ids}
    stored = key_values.read_many(session, keys.values())
    return {processor_id: json.loads(stored.get(key, "{}")) for processor_id, key in keys.items()}


def _key(processor_id: int) -> str:
    return f"problems:{processor_id}"


def _decode(listed: list[Any]) -> list[Problem]:
    names = [field.name for field in fields(Problem)]
    return [Problem(*map(each.get, names)) for each in listed]
