"""Compiles the store's statements to SQL that both MySQL and MariaDB run, with forced indexes.

It chooses each index as a database with partial indexes would. Each partial index of `queue` is
here an index on a generated column, which is NULL unless the row meets the index's condition. A
statement that has the condition is made to use that column.

The choice is then forced. A queue's statistics are nearly always stale, and a write that scans
waits for every row that another transaction has locked.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    BinaryExpression,
    BooleanClauseList,
    ColumnElement,
    Double,
    FromClause,
    Grouping,
    Integer,
    Join,
    Select,
    case,
    func,
    literal_column,
)
from sqlalchemy.dialects.mysql.base import MySQLCompiler, MySQLDialect, MySQLIdentifierPreparer
from sqlalchemy.dialects.mysql.reserved_words import RESERVED_WORDS_MARIADB, RESERVED_WORDS_MYSQL
from sqlalchemy.exc import CompileError
from sqlalchemy.sql import operators, visitors

from queued.store import expressions
from queued.store.backends.mysql import sql
from queued.store.expressions import sql_literal
from queued.store.session import Compiler
from queued.store.tables import IS_LISTED, READY, UNFINISHED, flag, q, queue

_LOOKUPS = (expressions.in_numbers, expressions.in_texts, expressions.equals_in_order)

_FOR_SHARE = "/*!80000 FOR SHARE */ /*M! LOCK IN SHARE MODE */"
# SQLAlchemy does not annotate its compilers throughout.
_BaseCompiler: Any = MySQLCompiler


class Index(NamedTuple):
    """Names an index. A partial one has a generated column, which stands for an ordinary one."""

    name: str
    generated: str | None = None
    stands_for: str | None = None
    # What the generated column is for the rows that are wanted.
    test: str = "IS NOT NULL"


_PRIMARY = Index("PRIMARY")
_CHILDREN = Index("queue_children")
_OPEN_CHILDREN = Index("queue_open_children", "open_parent_id", "parent_id")
_CLAIMED = Index("queue_ready", "ready_category", test="IS NULL")
_BY_CONDITION = [
    (READY, Index("queue_ready", "ready_category", "run_category")),
    (flag(q.holds), Index("queue_holding", "holding_category", "run_category")),
    (flag(q.parked), Index("queue_parked", "parked_category", "run_category")),
    (flag(q.stopping), Index("queue_stopping", "stopping_holder", "holder")),
    (q.run_at.is_not(None), Index("queue_timers")),
    (
        q.deadline.is_not(None) & q.holder.is_(None) & UNFINISHED,
        Index("queue_deadlines", "open_deadline", "deadline"),
    ),
    (q.status == sql_literal("Error"), Index("queue_errors", "is_error", test="= 1")),
    (q.holder > literal_column("0"), _CLAIMED),
    (q.holder.is_not(None), _CLAIMED),
    (q.parent_id.is_not(None) & UNFINISHED, _OPEN_CHILDREN),
    (IS_LISTED, Index("queue_by_category")),
]


def _choose(condition: ColumnElement[Any] | None) -> dict[FromClause, Index]:
    """Return the index for each table of a WHERE or ON, where there is a clear choice."""
    terms = [] if condition is None else list(_terms(condition))
    chosen: dict[FromClause, Index] = {}
    for column in filter(lambda each: each is not None, map(_looked_up, terms)):
        table = column.table
        # A table's first column is the first of its primary key.
        if column is table.c[0]:
            chosen[table] = _PRIMARY
        elif _stored_table(table) is queue and column.name == "parent_id":
            is_open = table is queue and _includes(terms, UNFINISHED)
            chosen.setdefault(table, _OPEN_CHILDREN if is_open else _CHILDREN)
        elif column is q.holder:
            chosen.setdefault(table, _CLAIMED)
    for required, index in _BY_CONDITION:
        if queue not in chosen and _includes(terms, required):
            chosen[queue] = index
    return chosen


def _terms(condition: Any) -> Iterator[Any]:
    """Split a condition at its ANDs."""
    if isinstance(condition, Grouping):
        yield from _terms(condition.element)
    elif isinstance(condition, BooleanClauseList) and condition.operator is operators.and_:
        for clause in condition.clauses:
            yield from _terms(clause)
    else:
        yield condition


def _includes(terms: Sequence[Any], required: ColumnElement[bool]) -> bool:
    return all(any(map(wanted.compare, terms)) for wanted in _terms(required))


def _looked_up(term: Any) -> Any:
    """Return the stored column that a term compares with given values, or None."""
    if not isinstance(term, BinaryExpression):
        return None
    function = getattr(term, "sql_function", None)
    if term.operator in (operators.eq, operators.between_op) or isinstance(function, _LOOKUPS):
        table = _stored_table(getattr(term.left, "table", None))
        return term.left if getattr(table, "metadata", None) is queue.metadata else None
    return None


def _stored_table(table: Any) -> Any:
    return getattr(table, "element", table)


class _StatementCompiler(_BaseCompiler):  # type: ignore[misc]
    """Adds index hints, and spells what SQLAlchemy cannot without knowing the server."""

    # The index on `queue` for the innermost statement that has chosen one.
    _index: Index | None = None

    def visit_select(self, statement: Any, **options: Any) -> Any:
        chosen = _choose(statement.whereclause)
        for table, index in chosen.items():
            statement = statement.with_hint(table, _forced(index))
            if index is _PRIMARY and statement._for_update_arg is not None:
                statement = statement.where(_reading_the_row(table))
        return self._using(chosen, super().visit_select, statement, options)

    def visit_update(self, statement: Any, **options: Any) -> Any:
        _refuse_reading_own_table(statement)
        chosen = _choose(statement.whereclause)
        if index := chosen.get(statement.table):
            statement = statement.with_hint(_forced(index))
        return self._using(chosen, super().visit_update, statement, options)

    def visit_delete(self, statement: Any, **options: Any) -> Any:
        _refuse_reading_own_table(statement)
        chosen = _choose(statement.whereclause)
        text = self._using(chosen, super().visit_delete, statement, options)
        if (index := chosen.get(statement.table)) is None:
            return text
        # Only the form for several tables takes a hint, and even then a list may cause a scan.
        table, _, condition = text.removeprefix("DELETE FROM ").partition(" WHERE ")
        source = f"{table} {_forced(index)}"
        key = statement.table.c[0]
        spelled = self.process(key, include_table=True)
        if listed := re.search(rf"\({re.escape(spelled)} IN %\(list:(\w+)\)s", condition):
            keys = sql.list_table(f"%({listed[1]})s", of_numbers=isinstance(key.type, Integer))
            source = f"{keys} AS listed STRAIGHT_JOIN {source} ON {spelled} = listed.value"
        return f"DELETE {table} FROM {source} WHERE {condition}"

    def visit_join(self, join: Any, **options: Any) -> Any:
        hints = {table: _forced(index) for table, index in _choose(join.onclause).items()}
        options["fromhints"] = hints | (options.get("fromhints") or {})
        is_looked_up = [side in hints for side in (join.left, join.right)]
        if join.isouter or sum(is_looked_up) != 1:
            return super().visit_join(join, **options)
        # The table that is looked up by its index must come second, or it would be scanned.
        ordered = join if is_looked_up[1] else Join(join.right, join.left, join.onclause)
        left, _, right = super().visit_join(ordered, **options).rpartition(" INNER JOIN ")
        return f"{left} STRAIGHT_JOIN {right}"

    def visit_column(self, column: Any, **options: Any) -> Any:
        text = super().visit_column(column, **options)
        index = self._index
        if index and column.table is queue and column.name == index.stands_for:
            return f"{text.removesuffix(column.name)}{index.generated}"
        return text

    def visit_funcfilter(self, filtered: Any, **options: Any) -> Any:
        """Spell FILTER as CASE, whose NULLs an aggregate ignores."""
        name = filtered.func.name
        (argument,) = filtered.func.clauses
        value = literal_column("1") if getattr(argument, "name", None) == "*" else argument
        return self.process(getattr(func, name)(case((filtered.criterion, value))), **options)

    def visit_cast(self, cast: Any, **options: Any) -> Any:
        if isinstance(cast.type, Double):
            return f"CAST({self.process(cast.clause, **options)} AS DOUBLE)"
        return super().visit_cast(cast, **options)

    def for_update_clause(self, select: Any, **options: Any) -> Any:
        return (
            super().for_update_clause(select, **options).replace("LOCK IN SHARE MODE", _FOR_SHARE)
        )

    def _using(
        self, chosen: dict[FromClause, Index], visit: Any, statement: Any, options: dict[str, Any]
    ) -> Any:
        """Compile a statement, with the generated column of its index in place of the ordinary."""
        outer = self._index
        self._index = index = chosen.get(queue)
        if index and index.generated:
            statement = statement.where(literal_column(f"({index.generated} {index.test})"))
        try:
            return visit(statement, **options)
        finally:
            self._index = outer


def _forced(index: Index) -> str:
    return f"FORCE INDEX ({index.name})"


def _reading_the_row(table: FromClause) -> ColumnElement[bool]:
    """Return a condition that always holds, and reads a column after the key.

    If a query reads only the key, the server may scan the forced index, and so lock every row.
    """
    return table.c[1].is_not_distinct_from(table.c[1])


def _refuse_reading_own_table(statement: Any) -> None:
    """Refuse on MariaDB too what MySQL would, so that the whole test suite notices."""
    for element in visitors.iterate(statement):
        if isinstance(element, Select) and any(
            each.is_derived_from(statement.table) for each in element.columns_clause_froms
        ):
            raise CompileError("a write cannot read its own table; use Backend.update_selected")


class _Preparer(MySQLIdentifierPreparer):
    """Quotes the words that either server reserves."""

    reserved_words = RESERVED_WORDS_MYSQL | RESERVED_WORDS_MARIADB


class _Dialect(MySQLDialect):
    """Compiles without a driver or a connection."""

    statement_compiler = _StatementCompiler
    preparer = _Preparer


def compiler_for(schema: str | None) -> Compiler:
    """Make a compiler whose placeholders `Literals` fills in."""
    return Compiler(_Dialect(paramstyle="pyformat"), schema)
