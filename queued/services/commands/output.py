"""Reads what a command prints, in bounded memory, and the lines that it appends to QUEUED_OUTPUT.

Each of those lines names a call, which is then made.
"""

import contextlib
import os
import selectors
import subprocess
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from time import monotonic
from types import new_class
from typing import Any, BinaryIO

from queued.domain.execution import Snooze
from queued.domain.requests import PRINTED_BYTES, keep_end, printed_text
from queued.domain.task_log import shortened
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

# A program that the command left running may keep its pipes open for ever.
_LINGER_SECONDS = 1.0
# How often to look for new lines in the output file, and for the command's exit.
_CHECK_SECONDS = 0.1
# The shortest time between two reports, so that a flood of output cannot occupy the processor.
_REPORT_SECONDS = 0.02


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
        is_flag = isinstance(parameters[key].default, bool)
        names_limit = function is Snooze and isinstance(value, str)
        if is_flag and value not in (True, False, None) and not names_limit:
            raise InvalidInput(f"{key} must be true or false, not {value!r:.60}")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in given:
            raise InvalidInput(f'{name} needs the key "{key}"')
    return given


class CommandStreams:
    """Feeds one command, keeps the ends of its stdout and stderr, and passes what is new on."""

    def __init__(self, report: Callable[[str, bytes], None]) -> None:
        self._report = report
        self._stdout = bytearray()
        self._stderr = bytearray()
        self._unreported: dict[str, bytes] = {}
        self._next_report_at = 0.0

    def whole_stdout(self) -> str | None:
        """Return stdout without its last line ends, or None if it is too large for a result."""
        is_whole = len(self._stdout) <= MAX_JSON_BYTES
        return printed_text(self._stdout).rstrip("\r\n") if is_whole else None

    def tails(self) -> dict[str, str]:
        """Return the end of each stream, by its name."""
        kept = {"stdout": self._stdout, "stderr": self._stderr}
        return {name: printed_text(data[-PRINTED_BYTES:]).strip() for name, data in kept.items()}

    def communicate(
        self, process: subprocess.Popen[bytes], payload: bytes, while_running: Callable[[], None]
    ) -> None:
        """Feed stdin, read stdout and stderr, and wait for the exit.

        `Popen.communicate` would keep all of the output, and could not call `while_running`.
        """
        assert process.stdin and process.stdout and process.stderr
        unsent = memoryview(payload)
        os.set_blocking(process.stdin.fileno(), False)
        give_up = None
        with selectors.PollSelector() as pipes:
            pipes.register(process.stdin, selectors.EVENT_WRITE)
            pipes.register(process.stdout, selectors.EVENT_READ, (self._stdout, MAX_JSON_BYTES + 1))
            pipes.register(process.stderr, selectors.EVENT_READ, (self._stderr, PRINTED_BYTES))
            while pipes.get_map():
                is_last_round = give_up is not None and monotonic() > give_up
                for key, _ in pipes.select(_REPORT_SECONDS if self._unreported else _CHECK_SECONDS):
                    if key.fileobj is process.stdin:
                        if not (unsent := _send(key.fd, unsent)):
                            pipes.unregister(process.stdin)
                            process.stdin.close()
                    elif chunk := os.read(key.fd, 1 << 16):
                        kept, size = key.data
                        keep_end(kept, chunk, size)
                        name = "stdout" if kept is self._stdout else "stderr"
                        self._unreported[name] = shortened(self._unreported.get(name, b"") + chunk)
                    else:
                        pipes.unregister(key.fileobj)
                if is_last_round:
                    break
                if give_up is None and process.poll() is not None:
                    give_up = monotonic() + _LINGER_SECONDS
                if self._next_report_at <= monotonic():
                    self._report_new_output()
                while_running()
        self._report_new_output()
        # A command can close its streams and go on.
        while process.poll() is None:
            while_running()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_CHECK_SECONDS)

    def _report_new_output(self) -> None:
        if self._unreported:
            for name, data in self._unreported.items():
                self._report(name, data)
            self._unreported.clear()
            self._next_report_at = monotonic() + _REPORT_SECONDS


def _send(pipe: int, data: memoryview) -> memoryview:
    """Write what fits, and return the rest. A command need not read its payload."""
    try:
        return data[os.write(pipe, data) :]
    except BrokenPipeError:
        return data[:0]
