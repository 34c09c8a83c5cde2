"""Spells the store's functions for MySQL and MariaDB.

Where the two differ, a statement has both spellings, each in a comment that only its server runs.
So nothing depends on which of them a URL leads to. Nothing depends on a session's time zone either.
"""

from typing import Any

from sqlalchemy import Text, literal
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from queued.payloads import letter_case
from queued.store import expressions
from queued.store.migrations.mysql import EXACT

_EPOCH = "TIMESTAMP '1970-01-01 00:00:00.000000'"
TO_EPOCH = f"(TIMESTAMPDIFF(MICROSECOND, {_EPOCH}, {{0}}) / 1e6)"
TO_INSTANT = f"TIMESTAMPADD(MICROSECOND, CAST(ROUND(({{0}}) * 1e6) AS SIGNED), {_EPOCH})"


def list_table(encoded: str, *, of_numbers: bool) -> str:
    """Spell a JSON list as a table, with the one column `value`."""
    kind = "BIGINT" if of_numbers else f"LONGTEXT CHARACTER SET utf8mb4 COLLATE {EXACT}"
    return f"JSON_TABLE({encoded}, '$[*]' COLUMNS (value {kind} PATH '$'))"


expressions.define_functions(
    "mysql",
    {
        expressions.to_instant: TO_INSTANT,
        expressions.to_epoch: TO_EPOCH,
        expressions.clock: "UTC_TIMESTAMP(6)",
        expressions.statement_time: "UTC_TIMESTAMP(6)",
        expressions.byte_length: "length({0})",
        expressions.position: f"instr(CONVERT({{0}} USING utf8mb4) COLLATE {EXACT}, {{1}})",
        expressions.as_unicode: "{0}",
        expressions.equals_in_order: "{0} = {1}",
        expressions.list_elements: list_table("{0}", of_numbers=False),
    },
)


@compiles(expressions.contains_in_any_case, "mysql")
def _contains(call: Any, compiler: SQLCompiler, **options: Any) -> str:
    """Replace the letters beyond ASCII one by one, since `lower` does not know them all."""

    def text(value: str) -> str:
        return compiler.process(literal(value, Text), **options)

    column, wanted = call.clauses
    folded = compiler.process(column, **options)
    for other, usual in letter_case.usual_forms(wanted.value).items():
        folded = f"replace({folded}, {text(other)}, {text(usual)})"
    # It comes last, because MySQL cuts a text short that `lower` would make longer.
    return f"(instr(lower({folded}), {text(letter_case.fold(wanted.value))}) > 0)"


@compiles(expressions.in_numbers, "mysql")
@compiles(expressions.in_texts, "mysql")
def _in_list(call: Any, compiler: SQLCompiler, **options: Any) -> str:
    """Write the list out. Joined to a JSON list instead, an UPDATE would scan the table."""
    column, placeholder = (compiler.process(each, **options) for each in call.clauses)
    name = placeholder.removeprefix("%(").removesuffix(")s")
    return f"({column} IN %(list:{name})s AND %(any:{name})s)"
