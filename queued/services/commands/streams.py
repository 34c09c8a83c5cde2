"""Reads what a command prints, in bounded memory."""

import contextlib
import os
import selectors
import subprocess
from collections.abc import Callable
from time import monotonic

from queued.domain.requests import PRINTED_BYTES, keep_end, printed_text
from queued.domain.task_log import shortened
from queued.payloads.values import MAX_JSON_BYTES

# A program that the command left running may keep its pipes open for ever.
_LINGER_SECONDS = 1.0
# How often to look for new lines in the output file, and for the command's exit.
_CHECK_SECONDS = 0.1
# The shortest time between two reports, so that a flood of output cannot occupy the processor.
_REPORT_SECONDS = 0.02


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

    def printed(self) -> str:
        """Return the ends of both streams, one after the other."""
        return "\n".join(filter(None, self.tails().values()))

    def add(self, name: str, chunk: bytes) -> None:
        """Take what the command has printed to "stdout" or "stderr"."""
        if name == "stdout":
            keep_end(self._stdout, chunk, MAX_JSON_BYTES + 1)
        else:
            keep_end(self._stderr, chunk, PRINTED_BYTES)
        self._unreported[name] = shortened(self._unreported.get(name, b"") + chunk)

    @property
    def has_printed(self) -> bool:
        return bool(self._stdout or self._stderr)

    @property
    def check_seconds(self) -> float:
        """Return how long to wait for output before `report_if_due` is called again."""
        return _REPORT_SECONDS if self._unreported else _CHECK_SECONDS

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
            pipes.register(process.stdout, selectors.EVENT_READ, "stdout")
            pipes.register(process.stderr, selectors.EVENT_READ, "stderr")
            while pipes.get_map():
                is_last_round = give_up is not None and monotonic() > give_up
                for key, _ in pipes.select(self.check_seconds):
                    if key.fileobj is process.stdin:
                        if not (unsent := _send(key.fd, unsent)):
                            pipes.unregister(process.stdin)
                            process.stdin.close()
                    elif chunk := os.read(key.fd, 1 << 16):
                        self.add(key.data, chunk)
                    else:
                        pipes.unregister(key.fileobj)
                if is_last_round:
                    break
                if give_up is None and process.poll() is not None:
                    give_up = monotonic() + _LINGER_SECONDS
                self.report_if_due()
                while_running()
        self.report()
        # A command can close its streams and go on.
        while process.poll() is None:
            while_running()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_CHECK_SECONDS)

    def report_if_due(self) -> None:
        if self._next_report_at <= monotonic():
            self.report()

    def report(self) -> None:
        """Pass on what has been printed since the last report."""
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
