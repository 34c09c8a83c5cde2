"""Chooses the rows of an old table that are copied, and the status that each one gets.

A row is *live* if it is unfinished and no ancestor of it has failed: the old queue would still have
run it. A tree is copied, with its finished rows, if any row in it is live.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from queued.domain.task import Status
from queued.errors import InvalidInput
from queued.payloads.values import MAX_TREE_DEPTH
from queued.store.importing.old_table import read_status
from queued.store.importing.source import SourceTable
from queued.store.session import Row, Session

UNFINISHED = (Status.PENDING, Status.PROCESSING)
FAILED = (Status.ERROR, Status.CANCELLED)


class OldRow(NamedTuple):
    """Holds a row's place in its tree, and its status. That is None if it is not one we know."""

    id: int
    parent_id: int | None
    status: Status | None


class Selection:
    """Walks through an old table in order of id. It holds one page, with that page's ancestors."""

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
