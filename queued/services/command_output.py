"""Reads the lines that a command appends to QUEUED_OUTPUT, and makes the call that each names."""

import json
import os
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import Any, BinaryIO

from queued.model.errors import Fail, InvalidInput, Snooze, suggest
from queued.model.exact_numbers import read_keeping_spelling
from queued.model.values import MAX_JSON_BYTES
from queued.services.task import Task

_TASK_METHODS = ("add_child", "update_meta", "progress", "publish")
_CALLS = (*_TASK_METHODS, "snooze", "fail")
# This leaves room for a payload and meta_data at their limit, written with escapes.
_MAX_LINE_BYTES = 4 * MAX_JSON_BYTES
_CHUNK_BYTES = 1 << 20
_REMEMBERED_BYTES = 4096


class CommandOutput:
    """Follows one command's output file while the command runs."""

    def __init__(self, path: Path, task: Task) -> None:
        # The first snooze or fail, which decides how the step ends.
        self.ending: Fail | Snooze | None = None
        # What is wrong with the file. Nothing is read after that.
        self.problem: str | None = None
        self._path = path
        self._task = task
        self._offset = 0
        # The last bytes that were read. If they change, the file was written over.
        self._last_read = b""
        self._unfinished_line = bytearray()
        self._line_number = 1

    def read_new_lines(self, *, command_ended: bool = False) -> None:
        """Act on the lines added since the last call. Only the very last needs no newline."""
        if self.problem:
            return
        try:
            with self._path.open("rb") as file:
                self._read(file)
            if command_ended:
                self._end_line()
        except InvalidInput as error:
            self.problem = f"line {self._line_number} of QUEUED_OUTPUT is not valid: {error}"
        except OSError as error:
            self.problem = f"cannot read QUEUED_OUTPUT: {error.strerror}; only append to that file"

    def _read(self, file: BinaryIO) -> None:
        size = os.fstat(file.fileno()).st_size
        file.seek(self._offset - len(self._last_read))
        if file.read(len(self._last_read)) != self._last_read:
            raise InvalidInput("the lines before it were overwritten; append, as >> does")
        while self._offset < size and (chunk := file.read(_CHUNK_BYTES)):
            self._offset += len(chunk)
            self._last_read = (self._last_read + chunk)[-_REMEMBERED_BYTES:]
            *line_ends, rest = chunk.split(b"\n")
            for line_end in line_ends:
                self._unfinished_line += line_end
                self._end_line()
            self._unfinished_line += rest
            if len(self._unfinished_line) > _MAX_LINE_BYTES:
                raise InvalidInput("it is longer than the limit of 32 MiB; pass a file's name")

    def _end_line(self) -> None:
        if text := _decode(self._unfinished_line):
            try:
                self._call(*_parse(text))
            except (Fail, Snooze) as ending:
                self.ending = self.ending or ending
        self._unfinished_line.clear()
        self._line_number += 1

    def _call(self, name: str, value: Any) -> None:
        if name == "fail":
            if not isinstance(value, str):
                raise InvalidInput('fail takes the reason as text, as in {"fail": "no such order"}')
            raise Fail(value)
        if name == "snooze":
            arguments = value if isinstance(value, dict) else {"seconds": value}
            raise Snooze(**_checked(name, Snooze, arguments))
        method = getattr(self._task, name)
        method(**_checked(name, method, value))


def _decode(line: bytearray) -> str:
    try:
        return line.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise InvalidInput("it is not UTF-8; convert it before you write it") from None


def _parse(text: str) -> tuple[str, Any]:
    """Return the name of a line's call, and its value."""
    try:
        line = json.loads(text, parse_float=read_keeping_spelling)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is too deep or has too long a number")
        raise InvalidInput(
            f"{text!r:.60} is not JSON ({cause}); write one whole object on each line"
        ) from None
    if isinstance(line, dict) and line.keys() == {"snooze", "limit"}:
        given = line["snooze"] if isinstance(line["snooze"], dict) else {"seconds": line["snooze"]}
        return "snooze", given | {"limit": line["limit"]}
    if not isinstance(line, dict) or len(line) != 1:
        raise InvalidInput('it must be an object with one key, as in {"progress": {"done": 3}}')
    ((name, value),) = line.items()
    if name not in _CALLS:
        remedy = suggest(name[:60], _CALLS) or f"; the calls are {', '.join(_CALLS)}"
        raise InvalidInput(f'unknown call "{name:.60}"{remedy}')
    return name, value


def _checked(name: str, function: Callable[..., Any], given: Any) -> dict[str, Any]:
    """Return a line's value as the function's keyword arguments, or say why it cannot be that."""
    parameters = signature(function).parameters
    if not isinstance(given, dict):
        raise InvalidInput(f"{name} takes an object, whose keys are {', '.join(parameters)}")
    for key, value in given.items():
        if key not in parameters:
            remedy = suggest(key[:60], parameters) or f"; its keys are {', '.join(parameters)}"
            raise InvalidInput(f'{name} has no key "{key:.60}"{remedy}')
        if isinstance(parameters[key].default, bool) and value not in (True, False, None):
            raise InvalidInput(f"{key} must be true or false, not {value!r:.60}")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in given:
            raise InvalidInput(f'{name} needs the key "{key}"')
    return given
