"""Holds the terms in which `tables.py` describes columns and tables.

One description gives both the table that statements are built on, and the SQL that creates it.
"""

from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, MetaData, Table, Text

from queued.store.expressions import Document, Instant, this_writer

# On MySQL a key has room for 3,072 bytes, and a character takes four.
KEY_CHARACTERS = 760


class Kind(NamedTuple):
    """Describes a column. It can be NULL, unless it is required or in the table's key."""

    # The name of the type, which `migrations/changes.py` spells for each database.
    spelling: str
    type: Any
    # The most characters, where the database needs a limit for a text in an index.
    length: int | None = None
    is_required: bool = False
    # SQL, in which "{now}" stands for the present instant.
    default: str | None = None
    # The migration that added the column, if that came later than the table.
    version: str | None = None
    # What every UPDATE of ours sets it to.
    on_update: Any = None

    def required(self, default: str | None = None) -> "Kind":
        return self._replace(is_required=True, default=default)

    def since(self, version: str) -> "Kind":
        return self._replace(version=version)


def string(length: int) -> Kind:
    """Return the kind of a text that can be in an index."""
    return Kind("string", Text, length)


def name(length: int) -> Kind:
    """Return the kind of a text that also sorts bytewise, so a prefix is one range of an index."""
    return Kind("name", Text, length)


# A table's whole key: a number that the database chooses, and never reuses.
ID = Kind("id", BigInteger)
BIGINT = Kind("bigint", BigInteger)
INTEGER = Kind("integer", Integer)
NUMBER = Kind("number", Double)
BOOLEAN = Kind("boolean", Boolean)
FLAG = BOOLEAN.required("false")
INSTANT = Kind("instant", Instant)
CREATED = INSTANT.required("({now})")
TEXT = Kind("text", Text)
DOCUMENT = Kind("text", Document)
VERSION = Kind("version", Text)
# The transaction that last wrote a row: see `horizons.py`.
WRITER = Kind("bigint", BigInteger, on_update=this_writer()).required("0")
# One longer than a name may be. Outside MySQL's strict mode a longer one is cut, and then still
# fails its CHECK.
NAME = name(256)
LONG_NAME = name(KEY_CHARACTERS)


def define(
    metadata: MetaData, table: str, /, *, since: str, primary_key: str, **columns: Kind
) -> Table:
    """Describe a table that migration `since` created. Put the key's columns first."""
    described = (
        Column(
            column,
            kind.type,
            onupdate=kind.on_update,
            info={"kind": kind.since(kind.version or since)},
        )
        for column, kind in columns.items()
    )
    info = {"version": since, "key": primary_key.split(", ")}
    return Table(table, metadata, *described, info=info)


def kind_of(column: Column[Any]) -> Kind:
    kind: Kind = column.info["kind"]
    return kind
