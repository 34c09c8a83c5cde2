"""Decodes an input file and counts its lines."""

import io
import json
from collections import deque
from typing import BinaryIO

from queued.model.errors import InvalidInput

# What an empty line may hold. A BOM is left by `cat a b`, and Ctrl-Z by DOS's `copy a+b`.
BLANKS = " \t\r\n\ufeff\x1a\xa0"

_PIECE = 64 * 1024
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x1f\x8b": "compressed; pipe it through zcat into --file -",
}


class BadLine(InvalidInput):
    """Reports a fault in an input file. The message names the file and the line."""


class Source:
    """Reads a file's text line by line, with a preview of what comes next."""

    def __init__(self, stream: BinaryIO, name: str, encoding: str | None = None) -> None:
        self.name = name
        # The number of the line that the next piece belongs to.
        self.line = 1
        buffered = io.BufferedReader(stream)  # type: ignore[type-var]
        start = buffered.peek(4)[:4]
        for signature, what in _NOT_TEXT.items():
            if start.startswith(signature):
                raise InvalidInput(f"{name} is {what}")
        self._encoding = encoding or json.detect_encoding(start)
        try:
            self._text = io.TextIOWrapper(buffered, self._encoding, newline="")
        except LookupError:
            raise InvalidInput(f'--encoding: "{encoding}" is unknown; try cp1252') from None
        self._unread: deque[str] = deque()
        self._lines_decoded = 0

    def piece(self) -> str:
        """Return the next line, or part of it if it is long, or "" at the end."""
        piece = self._unread.popleft() if self._unread else self._decode()
        self.line += piece.endswith(("\n", "\r"))
        return piece

    def skip_lines(self, count: int) -> None:
        while self.line <= count and self.piece():
            pass

    def preview(self, most: int) -> list[str]:
        """Return the next pieces, up to about `most` characters, without consuming them."""
        size = sum(map(len, self._unread))
        while size < most and (piece := self._decode()):
            self._unread.append(piece)
            size += len(piece)
        return list(self._unread)

    def starts_with(self, *texts: str) -> bool:
        return "".join(self.preview(_PIECE)).lstrip(BLANKS).startswith(texts)

    def error_at(self, line: int, problem: str) -> BadLine:
        return BadLine(f"{self.name}, line {line}: {problem}")

    def _decode(self) -> str:
        try:
            piece = self._text.readline(_PIECE)
            if len(piece) == _PIECE and piece.endswith("\r"):
                piece += self._text.readline(1)  # Keep a CRLF in one piece.
        except UnicodeError as error:
            before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            raise self.error_at(
                self._lines_decoded + before.count(b"\n") + 1,
                f"this is not {self._encoding.removesuffix('-sig').upper()} text; name the file's "
                "encoding, as in --encoding cp1252 (Excel in Western Europe and the Americas)",
            ) from None
        if not self._lines_decoded:
            piece = piece.lstrip("\ufeff")
        self._lines_decoded += piece.endswith(("\n", "\r"))
        return piece
