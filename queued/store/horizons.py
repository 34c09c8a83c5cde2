"""Lets a cycle's reads pass the index entries that an old snapshot keeps PostgreSQL from removing.

Each row carries `writer`, the transaction that last wrote it. A read that finds a range empty
proves that any later row in it comes from a transaction that had not yet committed. The oldest of
those is the range's *horizon*, and later reads ask for no older writer. An index that begins with
`writer` then gives them only what is new, and one that ends in it spares them visits to the table.

That rests on commits alone, and not on the order of ids or times, so it changes no result.
"""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, bindparam, func, literal_column, select

from queued.store.expressions import newest_writer, with_horizon

# Later than any instant that can be stored, and higher than any id that will be given out.
_LAST_INSTANT, _LAST_ID = 253_402_214_400, 2**62
HORIZON = bindparam("horizon", type_=BigInteger)


class ReadyHorizons(NamedTuple):
    """Holds the horizon of the ready tasks, and those of the categories that have older ones."""

    usual: int = 0
    older: Mapping[str, int] = MappingProxyType({})

    def of(self, category: str) -> int:
        return self.older.get(category, self.usual)


NO_HORIZONS = ReadyHorizons()


class FirstEntry:
    """Finds the lowest value in an index whose rows come and go, such as the next `run_at`."""

    def __init__(self, column: Any, condition: ColumnElement[bool], *leading: Any) -> None:
        """Describe the index. `leading` are any columns that it has before this one."""
        self.name = f"{column.table.name}_{column.name}_from"
        self.beyond_all = _LAST_ID if isinstance(column.type, BigInteger) else _LAST_INSTANT
        start = bindparam(self.name, type_=column.type)
        # It leaves out all that lies before the value which the latest look has found.
        self.is_from_first = column >= start
        writer = column.table.c.writer
        # A higher writer has come with a dump of another server, so the first look has seen it.
        is_new = writer.between(HORIZON, newest_writer())
        new = select(column).where(condition, column < start, is_new)
        first = select(column).where(condition).order_by(*leading, column)
        self.query = first = first.limit(literal_column("1"))
        earlier = new.order_by(writer).correlate(None).subquery()
        before = select(func.min(earlier.c[column.name])).scalar_subquery()
        rest = first.where(self.is_from_first).scalar_subquery()
        self.value = with_horizon(first.scalar_subquery(), func.coalesce(before, rest))

    def starting_at(self, found: float | None) -> dict[str, float]:
        """Return the parameter that says what was found, less a margin for rounding."""
        return {self.name: self.beyond_all if found is None else found - 1}


class Horizons:
    """Remembers what one processor's cycles have found empty."""

    def __init__(self, indexes: Iterable[FirstEntry]) -> None:
        # The parameters for those indexes.
        self.firsts: dict[str, float] = {"horizon": 0, **{each.name: 0 for each in indexes}}
        self.ready = NO_HORIZONS

    @property
    def oldest_writer(self) -> int:
        """Return the horizon of whatever the present cycle finds empty."""
        return int(self.firsts["horizon"])

    def note_firsts(self, found: Mapping[FirstEntry, float | None], oldest_writer: int) -> None:
        """Note what a statement has found, before its transaction has changed any of those rows."""
        self.firsts["horizon"] = oldest_writer
        for index, value in found.items():
            self.firsts |= index.starting_at(value)
