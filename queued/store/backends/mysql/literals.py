"""Writes parameters into a statement's text, which is the only way that these drivers send them.

It is done here, not by the driver, for three reasons. An application's connection may have any
character set and `sql_mode`. A statement's size must be known before it is sent, because one that
is too large ends the connection. And only a list that is written out gets a dependable plan.
"""

import json
import re
from base64 import b64encode
from collections.abc import Mapping
from math import isfinite
from typing import Any

# Printable ASCII, without the quote and the backslash. It means the same on every connection.
_PLAIN_TEXT = re.compile(r"[ -&(-\[\]-~]*")
_WHOLE_NUMBERS = re.compile(r"\[[0-9, ]+\]")
# Hexadecimal makes a true constant. Base64 is shorter, so the largest payload fits into 16 MiB.
_LONGEST_HEXADECIMAL = 2048


class Sql(str):
    """Marks a parameter that is a piece of our own SQL."""


def literal(value: object) -> str:
    """Spell a value in SQL, with ASCII characters only."""
    if value is None:
        return "NULL"
    if isinstance(value, str):
        return value if isinstance(value, Sql) else _text(value)
    if isinstance(value, int):
        return str(int(value))
    if not isinstance(value, float):
        raise TypeError(f"a parameter cannot be a {type(value).__name__}")
    if not isfinite(value):
        raise OverflowError(f"{value} cannot be stored")
    # Without an exponent, it would be a DECIMAL.
    return spelled if "e" in (spelled := repr(value)) else f"{spelled}e0"


def _text(value: str) -> str:
    if _PLAIN_TEXT.fullmatch(value):
        return f"'{value}'"
    encoded = value.encode()
    if len(encoded) <= _LONGEST_HEXADECIMAL:
        return f"_utf8mb4 X'{encoded.hex()}'"
    return f"CONVERT(FROM_BASE64('{b64encode(encoded).decode()}') USING utf8mb4)"


def _list(encoded: str) -> str:
    if _WHOLE_NUMBERS.fullmatch(encoded):
        return f"({encoded[1:-1]})"
    return f"({', '.join(map(literal, json.loads(encoded))) or 'NULL'})"


class Literals:
    """Fills in a template's placeholders, as the right side of the `%` operator.

    `%(x)s` is the parameter x. If x was made by `json_list`, `%(list:x)s` is its values in
    parentheses, and `%(any:x)s` is whether it has any. `%(table:x)s` is our table x.
    """

    def __init__(self, parameters: Mapping[str, Any], schema: str | None) -> None:
        self._parameters = parameters
        self._schema = schema

    def __getitem__(self, placeholder: str) -> str:
        form, _, name = placeholder.rpartition(":")
        if form == "table":
            return f"`{self._schema}`.{name}" if self._schema else name
        value = self._parameters[name]
        if form == "list":
            return _list(value)
        return literal(value != "[]" if form == "any" else value)
