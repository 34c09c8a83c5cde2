"""Compiles the store's statements to SQL that both MySQL and MariaDB run, with forced indexes."""

import re
from typing import Any

from sqlalchemy import Double, FromClause, Integer, Join, Select, case, func, literal_column
from sqlalchemy.dialects.mysql.base import MySQLCompiler, MySQLDialect, MySQLIdentifierPreparer
from sqlalchemy.dialects.mysql.reserved_words import RESERVED_WORDS_MARIADB, RESERVED_WORDS_MYSQL
from sqlalchemy.exc import CompileError
from sqlalchemy.sql import visitors

from queued.store.backends.mysql import indexes, sql
from queued.store.backends.mysql.indexes import Index
from queued.store.session import Compiler
from queued.store.tables import queue

_FOR_SHARE = "/*!80000 FOR SHARE */ /*M! LOCK IN SHARE MODE */"
# SQLAlchemy does not annotate its compilers throughout.
_BaseCompiler: Any = MySQLCompiler


class _StatementCompiler(_BaseCompiler):  # type: ignore[misc]
    """Adds index hints, and spells what SQLAlchemy cannot without knowing the server."""

    # The index on `queue` for the innermost statement that has chosen one.
    _index: Index | None = None

    def visit_select(self, statement: Any, **options: Any) -> Any:
        chosen = indexes.choose(statement.whereclause)
        for table, index in chosen.items():
            statement = statement.with_hint(table, _forced(index))
        return self._using(chosen, super().visit_select, statement, options)

    def visit_update(self, statement: Any, **options: Any) -> Any:
        _refuse_reading_own_table(statement)
        chosen = indexes.choose(statement.whereclause)
        if index := chosen.get(statement.table):
            statement = statement.with_hint(_forced(index))
        return self._using(chosen, super().visit_update, statement, options)

    def visit_delete(self, statement: Any, **options: Any) -> Any:
        _refuse_reading_own_table(statement)
        chosen = indexes.choose(statement.whereclause)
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
        hints = {table: _forced(index) for table, index in indexes.choose(join.onclause).items()}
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
