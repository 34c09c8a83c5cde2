"""Reads another queue's table, a page at a time, and chooses the rows to copy. It never writes."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import tzinfo
from typing import Any, NamedTuple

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

from queued.domain.task import Status
from queued.errors import InvalidInput, suggest
from queued.payloads.values import MAX_JSON_BYTES, MAX_TREE_DEPTH
from queued.store.database import Database
from queued.store.expressions import in_list, json_list
from queued.store.importing.old_table import DOCUMENTS, RowReader, match_columns, read_status
from queued.store.session import Row, Session

PAGE_ROWS = 1000

UNFINISHED = (Status.PENDING, Status.PROCESSING)
FAILED = (Status.ERROR, Status.CANCELLED)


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

    def groups(self, session: Session, ids: Sequence[int]) -> Iterator[list[dict[str, Any]]]:
        """Yield whole rows in the order given, in lists that are shorter if the rows are large."""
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
                yield list(map(by_id.pop, group))
                group, size = [], 0


def _find(name: str, known: Sequence[str], what: str) -> str:
    """Return the name as the database spells it."""
    if name in known:
        return name
    if alike := [each for each in known if each.lower() == name.lower()]:
        return alike[0]
    remedy = suggest(name, known) or "; check database_url, or write SCHEMA.TABLE"
    raise InvalidInput(f'there is no {what} "{name}"{remedy}')


class OldRow(NamedTuple):
    """Holds a row's place in its tree, and its status. That is None if it is not one we know."""

    id: int
    parent_id: int | None
    status: Status | None


class Selection:
    """Walks through an old table in order of id. It holds one page, with that page's ancestors.

    A row is *live* if it is unfinished and no ancestor of it has failed: the old queue would still
    have run it. A tree is copied, with its finished rows, if any row in it is live.
    """

    def __init__(
        self, session: Session, source: SourceTable, refuse: Callable[[int, str], None]
    ) -> None:
        """`refuse` is given the id and the problem of each row that cannot be copied."""
        # The rows that are left behind: those that failed, and unfinished ones below those.
        self.failed = 0
        self.below_failed = 0
        self._session = session
        self._source = source
        self._refuse = refuse

    def pages(self) -> Iterator[list[OldRow]]:
        """Yield the rows to copy, each after its parent. An ancestor may come more than once."""
        finished_roots = self._finished_roots_of_live_trees()
        for page in self._source.pages(self._session):
            known = self._with_ancestors(page)
            chosen: dict[int, OldRow] = {}
            for id_, _, status in page:
                try:
                    read_status(status)
                    lineage = _lineage(known, id_)
                except InvalidInput as error:
                    # A finished row whose parent was deleted is of no concern.
                    if known[id_].status in (None, *UNFINISHED):
                        self._refuse(id_, str(error))
                    continue
                root = lineage[0]
                if root.status in UNFINISHED or root.id in finished_roots:
                    # Only an ancestor with a higher id has not had its turn yet.
                    for depth, row in enumerate(lineage):
                        if row.id >= id_ and row.status:
                            chosen.setdefault(row.id, _as_copied(lineage[: depth + 1]))
                else:
                    self.failed += lineage[-1].status == Status.ERROR
                    self.below_failed += lineage[-1].status in UNFINISHED
            yield list(chosen.values())

    def _finished_roots_of_live_trees(self) -> set[int]:
        """Find the roots that are done before their descendants, as when one has been replayed."""
        roots = set()
        has_trees = "parent_id" in self._source.columns
        for page in self._source.pages(self._session) if has_trees else ():
            waiting = [row for row in page if row[1] and _old_row(*row).status in UNFINISHED]
            known = self._with_ancestors(waiting)
            for id_, _, _ in waiting:
                try:
                    lineage = _lineage(known, id_)
                except InvalidInput:
                    continue  # `pages` reports it.
                if lineage[0].status not in UNFINISHED and _as_copied(lineage).status in UNFINISHED:
                    roots.add(lineage[0].id)
        return roots

    def _with_ancestors(self, rows: list[Row]) -> dict[int, OldRow]:
        known: dict[int, OldRow] = {}
        for _ in range(MAX_TREE_DEPTH + 1):
            known |= {row[0]: _old_row(*row) for row in rows}
            if not (parents := {row[1] for row in rows if row[1] and row[1] not in known}):
                break
            rows = self._source.links(self._session, parents)
        return known


def _old_row(id_: int, parent_id: int | None, status: object) -> OldRow:
    try:
        return OldRow(id_, parent_id or None, read_status(status))
    except InvalidInput:
        return OldRow(id_, parent_id or None, None)


def _lineage(known: dict[int, OldRow], id_: int) -> list[OldRow]:
    """Return a row's ancestors from the root down, and then the row."""
    upwards = [known[id_]]
    while (parent_id := upwards[-1].parent_id) is not None:
        if len(upwards) >= MAX_TREE_DEPTH:
            raise InvalidInput(
                f"its ancestors form a loop, or over {MAX_TREE_DEPTH} levels; correct parent_id"
            )
        if parent_id not in known:
            relative = "parent" if len(upwards) == 1 else "ancestor"
            raise InvalidInput(
                f"its {relative} {parent_id} is missing; set parent_id to NULL in row "
                f"{upwards[-1].id}, or delete this row"
            )
        upwards.append(known[parent_id])
    return upwards[::-1]


def _as_copied(lineage: list[OldRow]) -> OldRow:
    """Return the last row, as Cancelled if an ancestor's failure would have cancelled it here."""
    *ancestors, row = lineage
    if row.status in UNFINISHED and any(ancestor.status in FAILED for ancestor in ancestors):
        return row._replace(status=Status.CANCELLED)
    return row
