"""Feeds a command its payload, and reads what it prints, in bounded memory."""

import contextlib
import os
import selectors
import subprocess
from collections.abc import Callable
from time import monotonic

from queued.domain.requests import PRINTED_BYTES, keep_end, printed_text
from queued.payloads.values import MAX_JSON_BYTES

# A program that the command left running may keep its pipes open for ever.
_LINGER_SECONDS = 1.0
# How often to look for new lines in the output file, and for the command's exit.
_CHECK_SECONDS = 0.1
# The shortest time between two reports, so that a flood of output cannot occupy the processor.
_REPORT_SECONDS = 0.02


class CommandStreams:
    """Keeps the ends of one command's stdout and stderr, and passes new output to `report`."""

    def __init__(self, report: Callable[[bytes], None]) -> None:
        self._report = report
        self._stdout = bytearray()
        self._stderr = bytearray()
        self._unreported = bytearray()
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
                        keep_end(self._unreported, chunk)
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
            self._report(bytes(self._unreported))
            self._unreported.clear()
            self._next_report_at = monotonic() + _REPORT_SECONDS


def _send(pipe: int, data: memoryview) -> memoryview:
    """Write what fits, and return the rest. A command need not read its payload."""
    try:
        return data[os.write(pipe, data) :]
    except BrokenPipeError:
        return data[:0]
