"""Reads another queue's table, a page at a time. It never writes to that table."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import tzinfo
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Integer,
    Text,
    bindparam,
    cast,
    column,
    func,
    inspect,
    literal,
    null,
    select,
    table,
)

from queued.errors import InvalidInput, suggest
from queued.payloads.values import MAX_JSON_BYTES
from queued.store.database import Database
from queued.store.expressions import in_list, json_list
from queued.store.importing.old_table import DOCUMENTS, RowReader, match_columns
from queued.store.session import Row, Session

PAGE_ROWS = 1000


class SourceTable:
    """Finds a table and its layout, and reads its rows under the names of our columns."""

    def __init__(
        self, database: Database, name: str, given: Mapping[str, str], zone: tzinfo | None
    ) -> None:
        with database.errors(), database.engine.connect() as connection:
            inspector = inspect(connection)
            default_schema = inspector.default_schema_name
            schema, _, name = name.rpartition(".")
            schema = _find(schema, inspector.get_schema_names(), "schema") if schema else ""
            schema = schema or default_schema or ""
            names = inspector.get_table_names(schema) + inspector.get_view_names(schema)
            name = _find(name, names, "table")
            types = {each["name"]: each["type"] for each in inspector.get_columns(name, schema)}
        # One spelling for each table, by which its rows are known to have been copied.
        self.name = name if schema == default_schema else f"{schema}.{name}"
        self.is_in_place_of_ours = name.lower() == "queue" and schema == (
            database.schema or default_schema
        )
        self.columns = match_columns(self.name, list(types), given)
        self.unread_columns = [name for name in types if name not in self.columns.values()]
        for ours in self.columns.keys() & {"id", "parent_id"}:
            if not isinstance(types[self.columns[ours]], Integer):
                raise InvalidInput(
                    f"{self.columns[ours]} in {self.name} is not an integer column; import from a "
                    "view that numbers the rows in the order in which they must run"
                )
        self.reader = RowReader(self.columns, zone)
        self._build_queries(schema, name, types)

    def _build_queries(self, schema: str, name: str, types: Mapping[str, Any]) -> None:
        id_name = self.columns["id"]
        untyped: list[Any] = [column(theirs) for theirs in types if theirs != id_name]
        source = table(name, column(id_name, BigInteger), *untyped, schema=schema)
        values: dict[str, Any] = {}
        for ours, theirs in self.columns.items():
            # A driver would decode JSON, and round its numbers.
            is_json = isinstance(types[theirs], JSON)
            values[ours] = cast(source.c[theirs], Text) if is_json else source.c[theirs]
        id_ = values["id"]
        wanted = in_list(id_, "ids")
        links = select(
            id_, values.get("parent_id", null()), values.get("status", literal("pending"))
        )
        lengths = [
            func.coalesce(func.length(values[name]), 0) for name in DOCUMENTS if name in values
        ]
        self._spare_rows = select(func.count() - func.count(id_.distinct()))
        self._first_page = links.order_by(id_).limit(bindparam("rows", PAGE_ROWS, Integer))
        self._next_page = self._first_page.where(id_ > bindparam("after"))
        self._links = links.where(wanted)
        self._sizes = select(id_, sum(lengths, literal(0))).where(wanted)
        self._rows = select(*(value.label(ours) for ours, value in values.items())).where(wanted)

    def check_ids(self, session: Session) -> None:
        if session.value(self._spare_rows):
            raise InvalidInput(
                f"{self.columns['id']} in {self.name} is NULL or repeated in some rows; "
                "name the primary key, with --column id=THEIRS"
            )

    def pages(self, session: Session) -> Iterator[list[Row]]:
        """Yield the id, parent and status of every row, in order of id."""
        page = session.rows(self._first_page)
        while page:
            yield page
            page = session.rows(self._next_page, after=page[-1][0])

    def links(self, session: Session, ids: Collection[int]) -> list[Row]:
        """Return the id, parent and status of those of the rows that exist."""
        return session.rows(self._links, ids=json_list(ids))

    def rows(self, session: Session, ids: Sequence[int]) -> Iterator[dict[str, Any]]:
        """Yield whole rows in the order given. It reads fewer at a time if they are large."""
        if not ids:
            return
        sizes: dict[int, int] = dict(session.rows(self._sizes, ids=json_list(ids)))
        group: list[int] = []
        size = 0
        for id_ in ids:
            group.append(id_)
            size += sizes.get(id_, 0)
            if size >= MAX_JSON_BYTES or id_ == ids[-1]:
                found = session.mappings(self._rows, ids=json_list(group))
                by_id = {row["id"]: row for row in found}
                if len(by_id) < len(group):
                    raise InvalidInput(
                        f"rows of {self.name} are being deleted; stop the old queue first"
                    )
                yield from map(by_id.pop, group)
                group, size = [], 0


def _find(name: str, known: Sequence[str], what: str) -> str:
    """Return the name as the database spells it."""
    if name in known:
        return name
    if alike := [each for each in known if each.lower() == name.lower()]:
        return alike[0]
    remedy = suggest(name, known) or "; check database_url, or write SCHEMA.TABLE"
    raise InvalidInput(f'there is no {what} "{name}"{remedy}')
