"""The few SQL expressions that each database spells in its own way."""

import json
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    ColumnElement,
    Double,
    Integer,
    Table,
    Text,
    TypeDecorator,
    bindparam,
    false,
    func,
    literal_column,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeEngine

SQLITE_FORMAT = "'%Y-%m-%d %H:%M:%f'"
_SQLITE_NOW = f"strftime({SQLITE_FORMAT}, 'now')"


def spelled(returns: TypeEngine[Any], *, postgresql: str, sqlite: str) -> Any:
    """A function whose SQL is a template per database, with `{0}` for its first argument."""
    templates = {"postgresql": postgresql, "sqlite": sqlite}

    class Spelled(FunctionElement[Any]):
        type = returns
        name = "value"
        inherit_cache = False

    @compiles(Spelled)
    def render(element: Spelled, compiler: SQLCompiler, **options: Any) -> str:
        arguments = (compiler.process(clause, **options) for clause in element.clauses)
        return templates[compiler.dialect.name].format(*arguments)

    return Spelled


to_instant = spelled(
    Double(),
    postgresql="to_timestamp({0})",
    sqlite=f"strftime({SQLITE_FORMAT}, {{0}}, 'unixepoch')",
)
to_epoch = spelled(
    Double(),
    postgresql="date_part('epoch', {0})",
    sqlite="(round((julianday({0}) - 2440587.5) * 86400000) / 1000)",
)


class Instant(TypeDecorator[float]):
    """A timestamp column. SQL converts it, so that no Python object is made per row."""

    impl = Double
    cache_ok = True

    def bind_expression(self, bindvalue: Any) -> Any:
        return to_instant(bindvalue)

    def column_expression(self, column: Any) -> Any:
        return to_epoch(column)


# Not now(), which stands still for the length of a transaction.
clock = spelled(Instant(), postgresql="clock_timestamp()", sqlite=_SQLITE_NOW)
# The same for all of a statement's rows and columns. The time that a transaction read at its
# beginning would be earlier than the `created` of rows that it has stored or seen since.
statement_time = spelled(Instant(), postgresql="statement_timestamp()", sqlite=_SQLITE_NOW)
byte_length = spelled(Integer(), postgresql="octet_length({0})", sqlite="length({0})")
position = spelled(Integer(), postgresql="strpos({0}, {1})", sqlite="instr({0}, {1})")

# A list is one JSON parameter, so a statement is compiled and planned once for any length.
_among_numbers = spelled(
    Boolean(),
    postgresql="{0} = ANY(ARRAY(SELECT json_array_elements_text({1}::json)::bigint))",
    sqlite="({0} IN (SELECT value FROM json_each({1})))",
)
_among_names = spelled(
    Boolean(),
    postgresql="{0} = ANY(ARRAY(SELECT json_array_elements_text({1}::json)))",
    sqlite="({0} IN (SELECT value FROM json_each({1})))",
)


def in_list(column: Any, name: str, values: Iterable[object] | None = None) -> ColumnElement[bool]:
    """`column` is in the list that the parameter `name` holds, as made by `listed`."""
    function = _among_numbers if isinstance(column.type, BigInteger | Integer) else _among_names
    given = None if values is None else json_list(values)
    condition: ColumnElement[bool] = function(column, bindparam(name, given, Text)).as_comparison(
        1, 2
    )
    return condition


def json_list(values: Iterable[object]) -> str:
    return json.dumps(list(values), ensure_ascii=False)


def sql_literal(text: str) -> ColumnElement[str]:
    """A constant of ours, written out: a parameter would not match a partial index."""
    return literal_column(f"'{text}'", Text)


def unindexed(condition: ColumnElement[bool]) -> ColumnElement[bool]:
    """Keeps the planner on the primary key.

    With stale statistics a partial index looks empty, and it would scan all of it instead.
    """
    return func.coalesce(condition, false())


_elements = spelled(
    Text(), postgresql="json_array_elements_text({0}::json)", sqlite="json_each({0})"
)


def elements(name: str) -> Any:
    """The list in the parameter `name` as a table, with the one column `value`."""
    return _elements(bindparam(name, type_=Text)).table_valued("value")


def upsert(is_postgres: bool, table: Table) -> Any:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return import_module(f"sqlalchemy.dialects.{'postgresql' if is_postgres else 'sqlite'}").insert(
        table
    )
