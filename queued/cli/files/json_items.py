"""Reads JSON Lines, a JSON array, or objects one after another as jq prints them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from queued.cli.files.source import BLANKS, Source
from queued.errors import InvalidInput
from queued.payloads.values import MAX_JSON_BYTES, MAX_JSON_DEPTH, USER_INPUT

_BLANKS = re.compile(f"[{BLANKS}]*")
_CHUNK = 64 * 1024
# Indentation and \u escapes can make the text of a payload longer than what is stored.
_LONGEST_ITEM = 4 * MAX_JSON_BYTES


def read_json(source: Source, *, arrays: bool) -> Iterator[tuple[int, Any]]:
    """Yield each item, with the line on which it starts."""
    reader = _Reader(source)
    if arrays and reader.peek() == "[":
        while reader.take("["):
            yield from _array_items(reader)
        if reader.peek():
            raise source.error_at(reader.line, "text follows the end of the array; remove it")
    while reader.peek():
        yield reader.item()


def _array_items(reader: "_Reader") -> Iterator[tuple[int, Any]]:
    while not reader.take("]"):
        if not reader.peek():
            raise reader.source.error_at(reader.line, "the array has no closing ]; is it cut off?")
        yield reader.item()
        if not reader.take(",") and reader.peek() not in ("]", ""):
            raise reader.source.error_at(reader.line, "a comma is missing before this item")


class _Reader:
    """Decodes values from a window that slides over the text."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.line = source.line
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """Return the next character that is not blank, or "" at the end."""
        while True:
            self._advance(_BLANKS.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def item(self) -> tuple[int, Any]:
        line = self.line
        value, end = self._value()
        if not isinstance(value, dict) and value != []:
            raise self.source.error_at(
                line,
                f'a payload is a JSON object such as {{"order": 7}}, not {json.dumps(value):.40}',
            )
        self._advance(end)
        return line, value or {}

    def _value(self) -> tuple[Any, int]:
        while True:
            try:
                return USER_INPUT.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # The window may end in the middle of a string, or of a short token.
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (cut_off and self._read_more()):
                    raise self._not_json(error) from None
            except RecursionError:
                problem = f"the payload is nested deeper than the limit of {MAX_JSON_DEPTH}"
                raise self.source.error_at(self.line, problem) from None
            except ValueError as error:
                raise self.source.error_at(self.line, str(error)) from None

    def _not_json(self, error: json.JSONDecodeError) -> InvalidInput:
        line = self.line + self._text.count("\n", self._at, error.pos)
        found = self._text[error.pos : error.pos + 30].partition("\n")[0].strip()
        where = f"at {found!r}" if found else "at the end"
        if line != self.line:
            where += f" on line {line}"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return self.source.error_at(self.line, f"this is not valid JSON: {cause}, {where}")

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        pending = len(self._text) - self._at
        if pending > _LONGEST_ITEM:
            raise self.source.error_at(
                self.line, "the payload is not valid JSON, or is larger than the limit of 8 MiB"
            )
        # Doubling keeps the attempts at a large item few.
        pieces = [self._text[self._at :]]
        size = 0
        while size < max(_CHUNK, pending) and (piece := self.source.piece()):
            pieces.append(piece + "\n" if piece.endswith("\r") else piece)
            size += len(piece)
        if size:
            self._text = "".join(pieces)
            self._at = 0
        return bool(size)
