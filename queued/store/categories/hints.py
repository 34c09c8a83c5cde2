"""Tells processors in which categories another task may have come first, although none was added.

A processor with very many categories that wait for a limit cannot afford to read them all again.
A hint only saves time: without it, the search for work finds the change later.
"""

import json
from collections.abc import Collection
from itertools import islice

from sqlalchemy import bindparam, delete, insert, select

from queued.domain.rules import Rules
from queued.parsing.patterns import span
from queued.store.categories import lanes
from queued.store.expressions import in_list, json_list
from queued.store.session import Session
from queued.store.tables import NOW, hints

# The search soon comes to one of so many categories by itself.
_MOST_CATEGORIES = 10_000
_MOST_RESUMED = 1000
_KEPT_SECONDS = 60.0
# An id that is missing may belong to an open transaction. So many of them are looked for again.
_MOST_MISSING = 100

_ID = hints.c.id
_IDS = in_list(_ID, "ids")
_ADD = insert(hints).values(categories=bindparam("names", type_=hints.c.categories.type))
_ROWS = select(_ID, hints.c.categories)
_UNREAD = _ROWS.where(bindparam("newest", type_=_ID.type) < _ID).union_all(_ROWS.where(_IDS))
_OLD = select(_ID).where(hints.c.created < NOW)
_LOCK = select(_ID).where(_IDS).with_for_update(skip_locked=True)
_DELETE = delete(hints).where(_IDS)


def add(session: Session, rules: Rules, categories: Collection[str]) -> None:
    """Store a hint about these categories, if there are limits for any to wait for."""
    if categories and rules.has_limits:
        names = json.dumps(list(islice(categories, _MOST_CATEGORIES)))
        session.post(_ADD, names=names)


def add_resumed(session: Session, rules: Rules, patterns: Collection[str]) -> None:
    """Store a hint about the categories that these pauses have covered."""
    if not rules.has_limits:
        return
    ranges = (span(each) for each in patterns if each.endswith("*"))
    covered = (lanes.first_models(session, low, high, _MOST_RESUMED) for low, high in ranges)
    names = {each for each in patterns if not each.endswith("*")}.union(*covered)
    add(session, rules, names)


def delete_old(session: Session, now: float) -> None:
    """Delete the hints that every processor has had time to read. It waits for no lock."""
    old = session.values(_OLD, now=now - _KEPT_SECONDS)
    if old and (locked := session.values(_LOCK, ids=json_list(old))):
        session.post(_DELETE, ids=json_list(locked))


class HintReader:
    """Reads each hint once, although their ids become visible out of order."""

    def __init__(self) -> None:
        self._newest = 0
        self._missing: list[int] = []

    def read(self, session: Session) -> list[str]:
        """Return the categories of the hints that have come since the last call."""
        rows = session.rows(_UNREAD, newest=self._newest, ids=json_list(self._missing))
        found: dict[int, str] = dict(rows)
        newest = max([self._newest, *found])
        passed = range(self._newest + 1, newest)[-_MOST_MISSING:]
        missing = [each for each in (*self._missing, *passed) if each not in found]
        self._newest, self._missing = newest, missing[-_MOST_MISSING:]
        return [name for names in found.values() for name in json.loads(names)]
