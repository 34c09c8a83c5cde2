"""Keeps the digits of JSON numbers that a float cannot hold."""

import json
import math
import os
import re
from typing import Any, Self

# The standard encoder cannot write given digits, so they pass through it as text with this prefix.
_MARK = os.urandom(16).hex()
_MARKED = re.compile(f'"{_MARK}([^"]+)"')
# A float holds any number that is written in so few characters, without an exponent.
_SAFE_LENGTH = 16


class ExactFloat(float):
    """Holds the float nearest to a JSON number, and prints as that number was written."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.text,)


def read_keeping_spelling(text: str) -> float:
    """Read a JSON number that has a fraction or an exponent. 1.10 keeps its last zero."""
    number = float(text)
    if repr(number) == text:
        return number
    if math.isinf(number) or (not number and text.lower().partition("e")[0].strip("-0.")):
        raise ValueError(f"the number {text:.40} is out of a float's range; put it in quotes")
    return ExactFloat(text)


def read_keeping_value(text: str) -> float:
    """Read such a number as an ordinary float, unless that would change its value."""
    if len(text) <= _SAFE_LENGTH and "e" not in text and "E" not in text:
        return float(text)
    number = read_keeping_spelling(text)
    if type(number) is float or not number:
        return float(number)
    from decimal import Decimal

    return float(number) if Decimal(text) == Decimal(repr(float(number))) else number


def marked(value: Any) -> Any:
    """Return the value with each ExactFloat as text, which `unmarked` makes a number again."""
    if isinstance(value, ExactFloat):
        return _MARK + value.text
    if isinstance(value, dict):
        return {key: marked(item) for key, item in value.items()}
    return [marked(item) for item in value] if isinstance(value, list) else value


def load_marked(text: str) -> Any:
    """Decode JSON with each number as text, which `unmarked` writes as it was spelt."""
    return json.loads(text, parse_float=_MARK.__add__, parse_int=_MARK.__add__)


def unmarked(text: str) -> str:
    return _MARKED.sub(r"\1", text)


def dumps(value: object, **options: Any) -> str:
    """Do as `json.dumps` does, but write each ExactFloat with all its digits."""
    if convert := options.get("default"):
        options["default"] = lambda other: marked(convert(other))
    return unmarked(json.dumps(marked(value), **options))
