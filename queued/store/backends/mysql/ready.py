"""Reads the ready index, which here has two ranges per category.

No generated column may use an AUTO_INCREMENT id, so `coalesce(place, id)` cannot be indexed. Tasks
with a place and tasks without one are each in order, and the two are merged after reading.
"""

import json
from collections.abc import Iterable, Sequence
from functools import cache
from operator import attrgetter

from sqlalchemy import ClauseElement, Integer, Text, bindparam, column, func, select

from queued.domain.execution import TaskRow
from queued.parsing.patterns import after
from queued.store.backends.mysql.session import MySQLSession
from queued.store.expressions import Instant, in_list, json_list, to_epoch
from queued.store.session import as_named
from queued.store.statements import NOT_PASSED, TASK_ROW
from queued.store.tables import q, queue

# Of more categories than this, most are probably small, and one range read gets all their tasks.
# That is likely sooner if only a few tasks of each are wanted.
_MANY_CATEGORIES, _FEW_CATEGORIES, _SHALLOW = 16, 2, 4
_ROWS_OF_A_SMALL_CATEGORY = 2
# The server's time for a UNION grows faster than its length.
_QUERIES_PER_UNION = 32
# How many index entries to read at first when listing categories, and at most.
_FIRST_PAGE, _LARGEST_PAGE = 32, 8192

_CATEGORY = column("ready_category", Text)
_ORDER = attrgetter("order")
_COUNT = bindparam("count", type_=Integer)
# Each row is one JSON array, which PyMySQL reads three times as fast as separate columns.
_READY = (
    select(
        func.json_array(
            *(to_epoch(c) if isinstance(c.type, Instant) else c for c in TASK_ROW.selected_columns)
        ),
        column("unchecked_key").is_not(None),
    )
    .with_hint(queue, "FORCE INDEX (queue_ready)")
    .limit(_COUNT)
)
_OF_MANY = _READY.where(in_list(_CATEGORY, "categories")).order_by(_CATEGORY)
_PAGE = (
    "FROM %(table:queue)s FORCE INDEX (queue_ready)"
    " WHERE ready_category >= %(low)s AND ready_category < %(high)s AND id + 0 <= %(newest)s"
    " ORDER BY ready_category LIMIT %(page)s"
)
# Spells `TaskRow.order` as text of a fixed length, so that a category's least is its first task's.
_ORDER_AS_TEXT = [
    f"LPAD(HEX(({number}) ^ (1 << 63)), 16, '0')"
    for number in ("negated_priority", "coalesce(place, id)", "-depth", "id")
]
_NAMES = (
    f"SELECT ready_category, count(*), NULL FROM (SELECT ready_category {_PAGE}) AS page"
    " GROUP BY ready_category"
)
_NAMES_AND_MODELS = (
    f"SELECT ready_category, count(*), substring(min(head), {16 * len(_ORDER_AS_TEXT) + 1}) FROM"
    f" (SELECT ready_category, concat({', '.join(_ORDER_AS_TEXT)}, model) AS head {_PAGE}) AS page"
    " GROUP BY ready_category"
)


@cache
def _one_range(lock: bool) -> ClauseElement:
    query = _READY.where(
        bindparam("category") == _CATEGORY,
        q.holder.is_(None),
        column("has_place") == bindparam("has_place"),
    ).order_by(column("negated_priority"), column("place"), column("negated_depth"), q.id)
    return query.where(NOT_PASSED).with_for_update(skip_locked=True) if lock else query


class ReadyTasks:
    """Reads the first ready tasks of some categories."""

    def __init__(
        self,
        session: MySQLSession,
        categories: Sequence[str],
        depth: int,
        passed: str | None = None,
    ):
        """Given the JSON list `passed`, it works as `Backend.lock_ready` does."""
        self._session = session
        self._depth = depth
        self._by_category: dict[str, list[TaskRow]] = {name: [] for name in categories}
        self._unchecked: set[int] = set()
        is_many = len(categories) > (_FEW_CATEGORIES if depth <= _SHALLOW else _MANY_CATEGORIES)
        self._read_each(self._read_small() if is_many else self._by_category, passed)

    def first(self) -> list[tuple[str, str]]:
        """Return each category with the model of its first task."""
        found = self._by_category.items()
        return [(name, min(rows, key=_ORDER).model) for name, rows in found if rows]

    def in_order(self) -> list[TaskRow]:
        """Return each category's tasks, up to the first whose unique_key has yet to be checked."""
        ordered = []
        for rows in self._by_category.values():
            for row in sorted(rows, key=_ORDER)[: self._depth]:
                if row.id in self._unchecked:
                    break
                ordered.append(row)
        return ordered

    def _read_small(self) -> list[str]:
        """Read whole categories in one pass. Returns those that it did not get to the end of."""
        names = self._by_category
        count = len(names) * _ROWS_OF_A_SMALL_CATEGORY
        rows = self._read(self._session.render(_OF_MANY, categories=json_list(names), count=count))
        if len(rows) < count:
            self._keep(rows)
            return []
        last = rows[-1].run_category
        self._keep(row for row in rows if row.run_category != last)
        return [name for name in names if name >= last]

    def _read_each(self, categories: Iterable[str], passed: str | None) -> None:
        session, query = self._session, _one_range(lock=passed is not None)
        queries = [
            session.render(
                query, category=name, has_place=has_place, count=self._depth, passed=passed
            )
            for name in categories
            for has_place in (False, True)
        ]
        for group in session.in_groups(queries, _QUERIES_PER_UNION):
            self._keep(self._read(f"({') UNION ALL ('.join(group)})"))

    def _read(self, sql: str) -> list[TaskRow]:
        found = self._session.script(sql).fetchall()
        rows = as_named(TaskRow, json.loads(f"[{','.join(array for array, _ in found)}]"))
        self._unchecked.update(row.id for row, pair in zip(rows, found, strict=True) if pair[1])
        return rows

    def _keep(self, rows: Iterable[TaskRow]) -> None:
        for row in rows:
            self._by_category[row.run_category].append(row)


def categories(
    session: MySQLSession, low: str, high: str, count: int, newest: int, with_models: bool
) -> list[tuple[str, str | None]]:
    """List up to `count` categories that have ready tasks, from `low` up to `high`.

    A recursive query does not seek on these servers. So each statement reads a page of the index,
    and the next one seeks past its last category. The pages grow while categories are small.

    A page also tells the first model of each category that it has in full. A query for each
    category would cost the server several times as much.
    """
    models: dict[str, str | None] = {}
    cut_off: set[str] = set()
    page = _FIRST_PAGE
    query = _NAMES_AND_MODELS if with_models else _NAMES
    while len(models) < count:
        cursor = session.execute(query, low=low, high=high, newest=newest, page=page)
        rows = sorted(cursor.fetchall())
        models |= {name: model for name, _, model in rows}
        if sum(size for _, size, _ in rows) < page:
            break
        last = rows[-1][0]
        cut_off.add(last)
        low = after(last)
        needed = (count - len(models)) * page // len(rows) + 1
        page = min(needed, page * 16, _LARGEST_PAGE) if len(rows) > 2 else _FIRST_PAGE
    names = list(models)[:count]
    if with_models:
        unsure = [name for name in names if name in cut_off]
        models.update(ReadyTasks(session, unsure, 1).first())
    return [(name, models[name]) for name in names]
