"""Copies an old table's unfinished trees in one transaction, and records which rows it copied."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from sqlalchemy import bindparam, func, insert, select

from queued.domain.execution import WAITING
from queued.domain.new_task import NewTask
from queued.domain.rules import Rules
from queued.domain.task import Status
from queued.errors import InvalidInput, SchemaError
from queued.formatting import counted
from queued.store import schema
from queued.store.database import Database
from queued.store.expressions import in_list, json_list, unindexed
from queued.store.importing.source import PAGE_ROWS, UNFINISHED, OldRow, Selection, SourceTable
from queued.store.session import Session
from queued.store.statements import IDS
from queued.store.tables import VERSION_TABLE, imports, q
from queued.store.tasks import adding, lifecycle, transitions, trees
from queued.store.transaction import Transaction

_PROBLEMS_SHOWN = 20
_MODELS_COUNTED = 100
_ERRORS = {
    "Error": ("Imported", "it had failed before it was imported"),
    "Cancelled": ("Cancelled", "it was cancelled, or an ancestor failed, before it was imported"),
}
_REQUIRED = {
    "number_of_trials": 0,
    "executed": False,
    "child_failed": False,
    "has_completed": False,
    "has_cleanup": False,
    "depth": 0,
}

_COPIES = select(imports.c.old_id, imports.c.task_id).where(
    in_list(imports.c.old_id, "ids"), unindexed(imports.c.source == bindparam("source"))
)
_RECORD = insert(imports).values({column: bindparam(column.name) for column in imports.c})
_PARENTS = select(q.id, q.run_category, q.root_id, q.place, q.depth).where(IDS)
_WAITING = (
    select(q.id)
    .where(q.id > bindparam("after"), q.id <= bindparam("last"))
    .where(unindexed(q.step == WAITING))
    .order_by(q.id)
    .limit(PAGE_ROWS)
)
_FAILED_CHILDREN = (
    select(q.parent_id, func.min(q.id))
    .where(in_list(q.parent_id, "ids"), unindexed(q.status == "Error"), q.run_at.is_(None))
    .group_by(q.parent_id)
)


@dataclass
class ImportReport:
    """Counts what an import copied, or would copy, and what it left behind."""

    copied: int = 0
    # Of those: finished rows of unfinished trees, rows that were running, and overdue ones.
    finished: int = 0
    interrupted: int = 0
    overdue: int = 0
    # The unfinished ones, for the first hundred models.
    models: Counter[str] = field(default_factory=Counter)
    copied_before: int = 0
    left_failed: int = 0
    left_below_failed: int = 0


def import_table(
    database: Database, source: SourceTable, rules: Rules, *, create: bool, dry_run: bool
) -> ImportReport:
    """Check every row, and then copy all or nothing. `create` allows migrating our tables."""
    with database.session() as session:
        _refuse_own_place(database, session, source)
        source.check_ids(session)
        has_record = database.backend.has_table(session, imports.name)
        # This takes no lock, so a table with a bad row costs the running queue nothing.
        check = _Scan(session, source, has_record=has_record)
        for _ in check.groups():
            pass
    if dry_run:
        return check.report
    schema.ensure_tables(database, migrate=create)
    with database.transaction() as session:
        database.backend.lock_name(session, "import")
        scan = _Scan(session, source, has_record=True)
        writer = _Writer(Transaction(session, database.backend, rules, session.now()), scan)
        for group in scan.groups():
            writer.write(group)
        writer.resume_parents()
        database.notify(session)
    return scan.report


def _refuse_own_place(database: Database, session: Session, source: SourceTable) -> None:
    if not source.is_in_place_of_ours:
        return
    if database.backend.has_table(session, VERSION_TABLE):
        raise InvalidInput(f"{source.name} is queued's own table; name the old queue's table")
    remedy = "rename it with `ALTER TABLE queue RENAME TO old_queue`, and import that"
    if not database.backend.capabilities.is_file:
        remedy = f'set schema = "queued" to put queued\'s tables elsewhere, or {remedy}'
    raise SchemaError(f'queued needs the name "queue" for a table of its own; {remedy}')


class _Scan:
    """Reads, checks and counts the rows that have yet to be copied."""

    def __init__(self, session: Session, source: SourceTable, *, has_record: bool) -> None:
        self.report = ImportReport()
        self.source_name = source.name
        # The task ids of the present page's rows, and of their parents, by old id.
        self.task_ids: dict[int, int] = {}
        self._session = session
        self._source = source
        self._has_record = has_record
        self._now = session.now()
        self._problems: list[str] = []
        self._problem_count = 0

    def groups(self) -> Iterator[list[tuple[OldRow, NewTask]]]:
        """Yield the rows in order, in lists of bounded size. Raise at the end if any is bad."""
        selection = Selection(self._session, self._source, self._refuse)
        # The ancestors that came before their turn, because a descendant has a lower id.
        early: set[int] = set()
        for page in selection.pages():
            rows = {row.id: row for row in page if row.id not in early}
            early |= _ids_out_of_order(page)
            self.task_ids = self._copies_of(rows)
            self.report.copied_before += len(rows.keys() & self.task_ids.keys())
            new_ids = [id_ for id_ in rows if id_ not in self.task_ids]
            for stored in self._source.groups(self._session, new_ids):
                group = []
                for values in stored:
                    row = rows[values["id"]]
                    try:
                        group.append((row, self._source.reader.read(values)))
                    except InvalidInput as error:
                        self._refuse(row.id, str(error))
                    else:
                        self._count(*group[-1])
                if not self._problems:
                    yield group
        self.report.left_failed = selection.failed
        self.report.left_below_failed = selection.below_failed
        self._raise_problems()

    def _copies_of(self, rows: dict[int, OldRow]) -> dict[int, int]:
        ids = {*rows, *(row.parent_id for row in rows.values() if row.parent_id)}
        if not (ids and self._has_record):
            return {}
        return dict(self._session.rows(_COPIES, source=self.source_name, ids=json_list(ids)))

    def _count(self, row: OldRow, task: NewTask) -> None:
        report = self.report
        report.copied += 1
        if row.status not in UNFINISHED:
            report.finished += 1
            return
        report.interrupted += row.status == Status.PROCESSING and not task.get("executed")
        report.overdue += task.get("deadline", self._now) < self._now
        if task["model"] in report.models or len(report.models) < _MODELS_COUNTED:
            report.models[task["model"]] += 1

    def _refuse(self, id_: int, problem: str) -> None:
        self._problem_count += 1
        if self._problem_count <= _PROBLEMS_SHOWN:
            self._problems.append(f"row {id_}: {problem}")

    def _raise_problems(self) -> None:
        if count := self._problem_count:
            rows = counted(count, "row")
            more = [f"and {count - _PROBLEMS_SHOWN:,} more"] if count > _PROBLEMS_SHOWN else []
            heading = f"nothing was copied, because of {rows} in {self._source.name}:"
            raise InvalidInput("\n  ".join([heading, *self._problems, *more]))


def _ids_out_of_order(rows: list[OldRow]) -> set[int]:
    """Return the ids of the rows that come before one with a lower id."""
    ids = [row.id for row in rows]
    lowest_after = list(accumulate(reversed(ids), min))[::-1]
    return {id_ for id_, lowest in zip(ids, lowest_after, strict=True) if id_ > lowest}


class _Writer:
    """Inserts rows as Pending tasks, and takes each on to its status by the usual transitions."""

    def __init__(self, transaction: Transaction, scan: _Scan) -> None:
        self._transaction = transaction
        self._session = transaction.session
        self._scan = scan
        self._first_id: int | None = None
        self._last_id = 0

    def write(self, group: list[tuple[OldRow, NewTask]]) -> None:
        task_ids = self._scan.task_ids
        tasks = self._stored_parents(group)
        unsent: dict[int, NewTask] = {}
        for row, given in group:
            if row.parent_id in unsent:
                self._insert(unsent)
            parent = None
            if row.parent_id is not None and not (parent := tasks.get(row.parent_id)):
                raise InvalidInput(
                    f"nothing was copied, because of row {row.id}: the copy of its parent "
                    f"{row.parent_id} has been deleted; set its parent_id to NULL"
                )
            tasks[row.id] = unsent[row.id] = self._new_task(row, given, parent)
        self._insert(unsent)
        source = self._scan.source_name
        self._session.run_many(
            _RECORD,
            ({"source": source, "old_id": r.id, "task_id": task_ids[r.id]} for r, _ in group),
        )
        self._set_statuses(group)

    def resume_parents(self) -> None:
        """Move on the parents that have no child left to wait for, or that one has failed."""
        after = self._first_id and self._first_id - 1
        while after is not None and (
            ids := self._session.values(_WAITING, after=after, last=self._last_id)
        ):
            after = ids[-1]
            trees.lock_trees_of(self._session, ids)
            failed: dict[int, int] = dict(self._session.rows(_FAILED_CHILDREN, ids=json_list(ids)))
            others = dict.fromkeys(set(ids) - failed.keys(), 0)
            lifecycle.update_parents(self._transaction, failed, failed=True)
            lifecycle.update_parents(self._transaction, others, failed=False)

    def _stored_parents(self, group: list[tuple[OldRow, NewTask]]) -> dict[int, NewTask]:
        """Return, by old id, the parents of these rows that are in the queue already."""
        task_ids = self._scan.task_ids
        old_ids = {task_ids[r.parent_id]: r.parent_id for r, _ in group if r.parent_id in task_ids}
        if not old_ids:
            return {}
        trees.lock_trees_of(self._session, old_ids)
        parents = self._session.mappings(_PARENTS, ids=json_list(old_ids))
        return {old_ids[parent["id"]]: parent for parent in parents}

    def _new_task(self, row: OldRow, given: NewTask, parent: NewTask | None) -> NewTask:
        now = self._transaction.now
        category = parent["run_category"] if parent else "default"
        task = {**_REQUIRED, "run_category": category, "created": now, **given}
        if parent:
            task["parent_id"] = parent["id"]
            task["root_id"] = parent.get("root_id") or parent["id"]
            task["depth"] = parent["depth"] + 1
            if task["run_category"] == category:
                task["place"] = parent.get("place") or parent["id"]
        if row.status == Status.COMPLETE:
            task["executed"] = True
        elif _is_waiting(row, task):
            # Which hooks its service has is known only in a worker, which skips a missing one.
            task |= {"has_completed": True, "has_cleanup": True, "run_at": None}
            task.setdefault("first_processed", now)
            task.setdefault("last_processed", now)
        return task

    def _insert(self, unsent: dict[int, NewTask]) -> None:
        """Insert the tasks, give each its id, and empty `unsent`."""
        ids = adding.add_all(self._session, unsent.values())
        for (old_id, task), task_id in zip(unsent.items(), ids, strict=True):
            self._scan.task_ids[old_id] = task["id"] = self._last_id = task_id
            self._first_id = self._first_id or task_id
        unsent.clear()

    def _set_statuses(self, group: list[tuple[OldRow, NewTask]]) -> None:
        task_ids = self._scan.task_ids
        if waiting := [task_ids[row.id] for row, task in group if _is_waiting(row, task)]:
            transitions.wait_for_children(self._transaction, waiting)
        finished: dict[str, list[int]] = defaultdict(list)
        for row, _ in group:
            if row.status and row.status not in UNFINISHED:
                finished[row.status.value].append(task_ids[row.id])
        for status, ids in finished.items():
            error_type, error = _ERRORS.get(status, (None, None))
            transitions.finalize(self._transaction, ids, status, error_type, error)


def _is_waiting(row: OldRow, task: NewTask) -> bool:
    """Tell whether the row's main code has succeeded, so only its children and hooks remain."""
    return row.status in UNFINISHED and bool(task.get("executed"))
