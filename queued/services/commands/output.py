"""Follows the file QUEUED_OUTPUT of a command that is started for one step, and makes its calls."""

import os
from pathlib import Path
from typing import Any, BinaryIO

from queued.errors import Fail, InvalidInput
from queued.services.commands import lines
from queued.services.task import Task

_CALLS = (*lines.TASK_CALLS, *lines.OUTCOMES, "expect_result")
_CHUNK_BYTES = 1 << 20
_REMEMBERED_BYTES = 4096


class CommandOutput:
    """Follows one command's output file while the command runs."""

    def __init__(self, path: Path, task: Task) -> None:
        # The first snooze, fail or error, which decides how the step ends.
        self.ending: Exception | None = None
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
            lines.check_length(self._unfinished_line)

    def _end_line(self) -> None:
        if not lines.is_blank(self._unfinished_line):
            try:
                self._call(*lines.call_in(lines.parse(self._unfinished_line), _CALLS))
            except Fail as ending:
                self.ending = self.ending or ending
        self._unfinished_line.clear()
        self._line_number += 1

    def _call(self, name: str, value: Any) -> None:
        if name in lines.TASK_CALLS:
            lines.call_task(self._task, name, value)
        elif name == "expect_result":
            if not isinstance(value, bool):
                raise InvalidInput("expect_result takes true or false")
            self.results_due = max(0, self.results_due + (1 if value else -1))
        elif isinstance(outcome := lines.outcome(name, value), Exception):
            self.ending = self.ending or outcome
        else:
            self.result = outcome
            self.has_result = True
            self.results_due = max(0, self.results_due - 1)
