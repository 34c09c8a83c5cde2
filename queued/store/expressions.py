"""Declares the few SQL expressions that each database spells in its own way.

Each backend gives its own spellings to `define_functions`, in its `sql.py`.
"""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    ColumnElement,
    Double,
    Integer,
    Text,
    TypeDecorator,
    bindparam,
    case,
    false,
    func,
    literal_column,
    type_coerce,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeEngine

from queued.payloads.values import MAX_JSON_BYTES, NOT_READ


class Instant(TypeDecorator[float]):
    """Maps a timestamp to seconds since 1970. SQL converts it, which saves an object per row."""

    impl = Double
    cache_ok = True

    def bind_expression(self, bindvalue: Any) -> Any:
        return to_instant(bindvalue)

    def column_expression(self, column: Any) -> Any:
        return to_epoch(column)


class Document(TypeDecorator[str]):
    """Holds JSON that any program may have stored. A SELECT returns NOT_READ for what is too large.

    So no query can exhaust the memory by one value. `unchecked` is the way around that.
    """

    impl = Text
    cache_ok = True

    def column_expression(self, column: Any) -> Any:
        return case((is_too_large(column), sql_literal(NOT_READ)), else_=unchecked(column))


def is_too_large(document: Any) -> ColumnElement[bool]:
    condition: ColumnElement[bool] = byte_length(document) > literal_column(str(MAX_JSON_BYTES))
    return condition


def unchecked(document: Any) -> ColumnElement[str]:
    """Select a document whatever its size."""
    return type_coerce(document, Text)


def _dialect_function(returns: TypeEngine[Any]) -> Any:
    class DialectFunction(FunctionElement[Any]):
        type = returns
        name = "value"
        inherit_cache = False

    return DialectFunction


def define_functions(dialect: str, templates: Mapping[Any, str]) -> None:
    """Tell SQLAlchemy how a dialect spells each function. `{0}` stands for the first argument."""

    def render(template: str, call: Any, compiler: SQLCompiler, **options: Any) -> str:
        return template.format(*(compiler.process(each, **options) for each in call.clauses))

    for function, template in templates.items():
        compiles(function, dialect)(partial(render, template))


# From seconds since 1970 to a timestamp, and back.
to_instant = _dialect_function(Double())
to_epoch = _dialect_function(Double())
# The present time. Unlike now(), it does not stand still for the length of a transaction.
clock = _dialect_function(Instant())
# A time that is the same for all of a statement's rows and columns. The time that a transaction
# read at its beginning would be earlier than the `created` of rows that it has seen since.
statement_time = _dialect_function(Instant())
byte_length = _dialect_function(Integer())
# Where the second text starts in the first, counted from 1, or else 0.
position = _dialect_function(Integer())
# Whether the first text contains the second, which is a parameter, in any letter case.
contains_in_any_case = _dialect_function(Boolean())
# A text with U+FFFD for whatever is not valid UTF-8, which some databases can store.
as_unicode = _dialect_function(Text())
# Like `=`, but the planner does not conclude that the column can be left out of an ORDER BY.
equals_in_order = _dialect_function(Boolean())
# A list is one JSON parameter, so a statement is compiled and planned once for any length.
in_numbers = _dialect_function(Boolean())
in_texts = _dialect_function(Boolean())
list_elements = _dialect_function(Text())
# The number of this transaction, the lowest that one which has yet to commit can have, and the
# highest whose rows this statement can see. They are 0 where `horizons.py` has no effect.
this_writer = _dialect_function(BigInteger())
oldest_writer = _dialect_function(BigInteger())
newest_writer = _dialect_function(BigInteger())
# Where those are 0, the first argument. Otherwise the second, which is its equal that uses them.
with_horizon = _dialect_function(Double())
WITHOUT_HORIZONS = {this_writer: "0", oldest_writer: "0", newest_writer: "0", with_horizon: "{0}"}


def in_list(column: Any, name: str, values: Iterable[object] | None = None) -> ColumnElement[bool]:
    """Test that `column` is in the list that the parameter `name` holds, as made by `json_list`."""
    function = in_numbers if isinstance(column.type, BigInteger | Integer) else in_texts
    parameter = bindparam(name, None if values is None else json_list(values), Text)
    condition: ColumnElement[bool] = function(column, parameter).as_comparison(1, 2)
    return condition


def elements(name: str) -> Any:
    """Turn the list in the parameter `name` into a table, with the one column `value`."""
    return list_elements(bindparam(name, type_=Text)).table_valued("value")


def json_list(values: Iterable[object]) -> str:
    """Encode a list as the one parameter that `in_list` and `elements` take."""
    return json.dumps(list(values), ensure_ascii=False)


def sql_literal(text: str) -> ColumnElement[str]:
    """Write out a constant of ours. A parameter would not match a partial index."""
    return literal_column(f"'{text}'", Text)


def unindexed(condition: ColumnElement[bool]) -> ColumnElement[bool]:
    """Hide a condition from the planner, which keeps it on the primary key.

    With stale statistics a partial index looks empty, and the planner would scan all of it.
    """
    return func.coalesce(condition, false())
