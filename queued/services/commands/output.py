"""Reads the lines that a command appends to QUEUED_OUTPUT, and makes the call that each names."""

import os
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from types import new_class
from typing import Any, BinaryIO

from queued.domain.execution import Snooze
from queued.errors import Fail, InvalidInput, suggest
from queued.payloads.values import MAX_JSON_BYTES, USER_INPUT, Unstorable, check_name
from queued.services.task import Task

_TASK_METHODS = ("add_child", "update_meta", "progress", "publish")
_OUTCOMES = ("snooze", "fail", "error", "result", "unstorable_result", "expect_result")
_CALLS = (*_TASK_METHODS, *_OUTCOMES)
# This leaves room for a payload and meta_data at their limit, written with escapes.
_MAX_LINE_BYTES = 4 * MAX_JSON_BYTES
_CHUNK_BYTES = 1 << 20
_REMEMBERED_BYTES = 4096


class CommandFailed(Exception):
    """Fails a trial whose command could not start, did not succeed, or wrote an invalid line."""


class CommandOutput:
    """Follows one command's output file while the command runs."""

    def __init__(self, path: Path, task: Task) -> None:
        # The first snooze, fail or error, which decides how the step ends.
        self.ending: Fail | Snooze | CommandFailed | None = None
        # The last result, if a line has given one.
        self.result: Any = None
        self.has_result = False
        # How many results the command has promised and not given. It may start several programs.
        self.results_due = 0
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
            except (Fail, Snooze, CommandFailed) as ending:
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
        if name == "error":
            raise _error(**_checked(name, _error, value))
        if name == "expect_result":
            if not isinstance(value, bool):
                raise InvalidInput("expect_result takes true or false")
            self.results_due = max(0, self.results_due + (1 if value else -1))
        elif name == "result":
            self._set_result(value)
        elif name == "unstorable_result":
            if not isinstance(value, str):
                raise InvalidInput("unstorable_result takes the cause as text")
            self._set_result(Unstorable(value))
        else:
            method = getattr(self._task, name)
            method(**_checked(name, method, value))

    def _set_result(self, result: Any) -> None:
        self.result = result
        self.has_result = True
        self.results_due = max(0, self.results_due - 1)


def _error(
    message: object, type: object = "CommandFailed", trace: object = "", final: bool = False
) -> Exception:
    """Return an exception for an `error` line. The name of its class becomes the error_type."""
    if not (isinstance(message, str) and isinstance(trace, str)):
        raise InvalidInput("the message and the trace of an error must be text")
    bases = (CommandFailed, Fail) if final else (CommandFailed,)
    kind = new_class(check_name(type, "type"), bases)
    error: Exception = kind(f"{message.strip() or '(no message)'}\n\n{trace}".strip())
    return error


def _decode(line: bytearray) -> str:
    try:
        return line.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise InvalidInput("it is not UTF-8; convert it before you write it") from None


def _parse(text: str) -> tuple[str, Any]:
    """Return the name of a line's call, and its value."""
    try:
        line = USER_INPUT.decode(text)
    except InvalidInput:
        raise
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
