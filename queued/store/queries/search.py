"""Finds tasks, their history and their errors."""

from typing import Any

from sqlalchemy import (
    ColumnElement,
    Select,
    Text,
    bindparam,
    case,
    func,
    literal,
    null,
    or_,
    select,
)

from queued.domain.checkpoints import UNDO
from queued.domain.selection import Selection
from queued.domain.task import PUBLIC_COLUMNS, TaskRecord, Trial
from queued.errors import TaskNotFound
from queued.parsing.patterns import is_prefix, span, stem
from queued.parsing.times import from_epoch
from queued.payloads.values import NOT_READ, as_text
from queued.reports.types import ErrorGroup
from queued.store.expressions import (
    Instant,
    as_unicode,
    byte_length,
    contains_in_any_case,
    in_list,
    is_too_large,
    json_list,
    sql_literal,
    unchecked,
)
from queued.store.session import Session
from queued.store.statements import EXISTING, IDS
from queued.store.tables import IS_LISTED, q, queue, trials

_MESSAGE_LENGTH = 500
_PREVIEW_BYTES = 64 * 1024

_TASK = bindparam("task", type_=q.id.type)
RECORD = select(*(q[name] for name in PUBLIC_COLUMNS))
_SHORT: dict[str, Any] = {
    **dict.fromkeys(("payload", "meta_data", "result"), null()),
    "error": func.substr(q.error, 1, _MESSAGE_LENGTH),
}
BRIEF = select(*(_SHORT.get(name, q[name]).label(name) for name in PUBLIC_COLUMNS))
_CUT = _SHORT | {
    column.name: case(
        (is_too_large(column), sql_literal(NOT_READ)),
        (byte_length(column) > _PREVIEW_BYTES, func.substr(column, 1, _MESSAGE_LENGTH)),
        else_=unchecked(column),
    )
    for column in (q.payload, q.result)
}
# Like BRIEF, with the payload and the result. Of a long one, it has only the text's beginning.
PREVIEW = select(*(_CUT.get(name, q[name]).label(name) for name in PUBLIC_COLUMNS))
_ONE = RECORD.where(q.id == _TASK)
_STATE = select(q.status, q.run_at).where(q.id == _TASK)
_HISTORY = (
    select(*(trials.c[name] for name in Trial.__dataclass_fields__))
    .where(trials.c.task_id == _TASK)
    .order_by(trials.c.id)
)
_MESSAGES = select(q.id, _SHORT["error"]).where(IDS)
_LAST_CHANGE = func.coalesce(q.finished, q.last_processed, q.created)


def in_category(pattern: str) -> ColumnElement[bool]:
    return (
        category_matches(pattern) if is_prefix(pattern) else category_matches(pattern) & IS_LISTED
    )


def category_matches(pattern: str) -> ColumnElement[bool]:
    """Do as `in_category` does, but read no other column, and so use no index."""
    category = _as_shown(q.run_category, pattern)
    if not is_prefix(pattern):
        return category == stem(pattern)
    low, high = span(pattern)
    return (category >= low) & (category < high)


def _as_shown(column: ColumnElement[str], wanted: str) -> ColumnElement[str]:
    """Let a name that is not valid UTF-8 be found as it is shown, with replacement characters."""
    shown: ColumnElement[str] = as_unicode(column) if "\ufffd" in wanted else column
    return shown


def _of_model(pattern: str) -> ColumnElement[bool]:
    if not is_prefix(pattern):
        return _as_shown(q.model, pattern) == stem(pattern)
    return func.substr(q.model, 1, len(stem(pattern))) == literal(stem(pattern), Text)


def conditions(selection: Selection) -> list[ColumnElement[bool]]:
    """Turn a selection into conditions on `queue`. `scanning` applies a `payload` filter."""
    assert selection.payload is None
    found = [] if selection.model is None else [_of_model(selection.model)]
    if selection.error_type is not None:
        found.append(_as_shown(q.error_type, selection.error_type) == selection.error_type)
    if selection.ids is not None:
        found.append(in_list(q.id, "selected", selection.ids))
    if selection.statuses:
        found.append(or_(*(q.status == sql_literal(status) for status in selection.statuses)))
    if selection.category is not None:
        found.append(in_category(selection.category))
    if selection.parent is not None:
        found.append(q.parent_id == selection.parent)
    if selection.before is not None:
        found.append(q.id < selection.before)
    if selection.after is not None:
        found.append(q.id > selection.after)
    if selection.error is not None:
        found.append(contains_in_any_case(q.error, literal(selection.error, Text)))
    if selection.since is not None:
        found.append(literal(selection.since, Instant) <= _LAST_CHANGE)
    if selection.unchanged_since is not None:
        instant = literal(selection.unchanged_since, Instant)
        found += (each.is_(None) | (each <= instant) for each in (q.last_processed, q.finished))
    return found


def task_columns(session: Session, task_id: int) -> dict[str, Any] | None:
    return next(iter(session.mappings(_ONE, task=task_id)), None)


def task(session: Session, task_id: int) -> TaskRecord | None:
    columns = task_columns(session, task_id)
    return TaskRecord.from_row(columns) if columns else None


def document(session: Session, task_id: int, name: str, *, any_size: bool = False) -> str | None:
    """Return the text of a task's payload, meta_data or result, or raise TaskNotFound."""
    column = unchecked(q[name]) if any_size else q[name]
    if row := session.row(select(column).where(q.id == _TASK), task=task_id):
        text: str | None = as_text(row[0])
        return text
    raise TaskNotFound(task_id)


def state(session: Session, task_id: int) -> tuple[Any, ...] | None:
    """Return a task's status and run_at, which tell whether it is final."""
    return session.row(_STATE, task=task_id)


def missing(session: Session, ids: tuple[int, ...]) -> list[int]:
    """Return the ids that no task has."""
    return sorted(set(ids).difference(session.values(EXISTING, ids=json_list(ids))))


def tasks(
    session: Session,
    selection: Selection,
    limit: int | None,
    *,
    newest_first: bool,
    columns: Select[Any],
) -> list[TaskRecord]:
    """List the selected tasks. `columns` is RECORD, PREVIEW or BRIEF."""
    query = columns.where(*conditions(selection))
    query = query.order_by(q.id.desc() if newest_first else q.id).limit(limit)
    return [TaskRecord.from_row(row) for row in session.mappings(query)]


def count(session: Session, selection: Selection) -> int:
    return int(session.value(select(func.count()).select_from(queue).where(*conditions(selection))))


def history(session: Session, task_id: int) -> list[Trial]:
    rows = session.mappings(_HISTORY, task=task_id)
    for row in rows:
        row.update(started=from_epoch(row["started"]), ended=from_epoch(row["ended"]))
    return [Trial(**row) for row in rows]


def errors(session: Session, selection: Selection, limit: int | None) -> list[ErrorGroup]:
    """Group the selected tasks by model and error_type. Undos come first, then the largest."""
    group = (q.model, q.error_type)
    latest_first = (_LAST_CHANGE.desc(), q.id.desc())
    ranked = (
        select(
            *group,
            func.count().over(partition_by=group).label("size"),
            func.count(q.run_at).over(partition_by=group).label("retrying"),
            func.count(case((q.role == sql_literal(UNDO), q.id)))
            .over(partition_by=group)
            .label("undos"),
            q.id,
            _LAST_CHANGE.label("changed"),
            func.row_number().over(partition_by=group, order_by=latest_first).label("recency"),
        )
        .where(*conditions(selection))
        .subquery("ranked")
        .c
    )
    size = ranked.size
    groups = session.rows(
        select(
            ranked.model, ranked.error_type, size, size - ranked.retrying, ranked.id, ranked.changed
        )
        .add_columns(ranked.undos)
        .where(ranked.recency == 1)
        .order_by(ranked.undos == 0, size.desc(), ranked.model, ranked.error_type)
        .limit(limit)
    )
    messages: dict[int, str] = dict(
        session.rows(_MESSAGES, ids=json_list(each[4] for each in groups))
    )
    return [
        ErrorGroup(
            model,
            kind,
            size,
            final,
            last_id,
            from_epoch(at),
            _first_line(messages.get(last_id)),
            undos,
        )
        for model, kind, size, final, last_id, at, undos in groups
    ]


def _first_line(error: str | None) -> str:
    return str(error or "").strip().partition("\n")[0]
