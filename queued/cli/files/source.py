"""Decodes an input file and counts its lines."""

import io
import json
from collections import deque
from collections.abc import Iterator
from typing import BinaryIO

from queued.errors import InvalidInput
from queued.payloads.values import MAX_JSON_BYTES

# What an empty line may hold. A BOM is left by `cat a b`, and Ctrl-Z by DOS's `copy a+b`.
BLANKS = " \t\r\n\ufeff\x1a\xa0"

_PIECE = 64 * 1024


class BadLine(InvalidInput):
    """Reports a fault in an input file. The message names the file and the line."""


class Source:
    """Reads a file's text line by line, with a preview of what comes next."""

    def __init__(self, stream: BinaryIO, name: str, encoding: str | None = None) -> None:
        self.name = name
        # The number of the line that the next piece belongs to.
        self.line = 1
        buffered = io.BufferedReader(stream)  # type: ignore[type-var]
        self._encoding = encoding or json.detect_encoding(buffered.peek(4)[:4])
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

    def lines(self) -> Iterator[str]:
        while line := self.piece():
            while not line.endswith(("\n", "\r")) and (more := self.piece()):
                line += more
                if len(line) > MAX_JSON_BYTES:
                    raise self.error_at(self.line, "the row is larger than the limit of 8 MiB")
            yield line

    def skip_lines(self, count: int) -> None:
        while self.line <= count and self.piece():
            pass

    def preview(self) -> list[str]:
        """Return the next pieces, some 64 KiB of them, without consuming them."""
        size = sum(map(len, self._unread))
        while size < _PIECE and (piece := self._decode()):
            self._unread.append(piece)
            size += len(piece)
        return list(self._unread)

    def starts_with(self, *texts: str) -> bool:
        return "".join(self.preview()).lstrip(BLANKS).startswith(texts)

    def error_at(self, line: int, problem: str) -> BadLine:
        return BadLine(f"{self.name}, line {line}: {problem}")

    def not_text(self, line: int) -> BadLine:
        return self.error_at(
            line,
            f"this is not {self._encoding.removesuffix('-sig').upper()} text; name its encoding, "
            "as in --encoding cp1252, or if it is a workbook save it as CSV, or unpack it",
        )

    def _decode(self) -> str:
        try:
            piece = self._text.readline(_PIECE)
            if len(piece) == _PIECE and piece.endswith("\r"):
                piece += self._text.readline(1)  # Keep a CRLF in one piece.
        except UnicodeError as error:
            before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            raise self.not_text(self._lines_decoded + before.count(b"\n") + 1) from None
        if not self._lines_decoded:
            piece = piece.lstrip("\ufeff")
        self._lines_decoded += piece.endswith(("\n", "\r"))
        return piece
