"""Writes logs to stderr: readable on a terminal, and otherwise one JSON object per line.

It also paces the retries and the lines while a database or a broker is unavailable.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, MutableMapping
from select import PIPE_BUF
from typing import Any

from queued.formatting import printable

# The levels of `logging`, which is imported late to keep start-up quick.
_DEBUG = 10
_WARNING = 30


class _Gathering(threading.local):
    """Holds the lines that a thread has yet to write, while it is inside `gathered`."""

    text: str | None = None


_gathering = _Gathering()


@contextlib.contextmanager
def gathered() -> Iterator[None]:
    """Write a block's many lines with few system calls, each of which hands the GIL over."""
    _gathering.text = ""
    try:
        yield
    finally:
        text, _gathering.text = _gathering.text, None
        if text:
            _write(text)


def _write(text: str) -> None:
    """Write to the current `sys.stderr`, which a progress bar or a service may replace."""
    # A full disk or a closed pipe must not stop the work.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()


class _Stderr:
    """Takes structlog's finished lines."""

    def msg(self, line: str) -> None:
        earlier = _gathering.text
        if earlier is None:
            _write(f"{line}\n")
        elif earlier and len(earlier) + len(line) >= PIPE_BUF:  # More could mix with a worker's.
            _write(earlier)
            _gathering.text = f"{line}\n"
        else:
            _gathering.text = f"{earlier}{line}\n"

    debug = info = warning = error = critical = exception = msg


def _drop_unwanted_debug(_logger: object, level: str, event: MutableMapping[str, Any]) -> Any:
    """Keep a debug line only if the application has asked `logging` for that level."""
    # A line that names its logger comes from `logging`, which has checked the level already.
    if level == "debug" and "logger" not in event:
        import logging

        import structlog

        if not logging.root.isEnabledFor(_DEBUG):
            raise structlog.DropEvent
    return event


def _escape(_logger: object, _level: str, event: MutableMapping[str, Any]) -> Any:
    return {
        key: printable(value, lines=key == "exception") if isinstance(value, str) else value
        for key, value in event.items()
    }


def make_logger(*, quiet: bool = False) -> Any:
    """Return a structlog logger, leaving the application's own structlog configuration alone."""
    import structlog

    rendering: list[Any] = [structlog.processors.JSONRenderer()]
    if sys.__stderr__ and not sys.__stderr__.closed and sys.__stderr__.isatty():
        # Plain tracebacks: rich ones print local variables, secrets included.
        plain = structlog.dev.plain_traceback
        console = structlog.dev.ConsoleRenderer(sort_keys=False, exception_formatter=plain)
        rendering = [_escape, console]
    return structlog.wrap_logger(
        _Stderr(),
        processors=[
            _drop_unwanted_debug,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            *rendering,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(_WARNING if quiet else _DEBUG),
    ).bind()


class Backoff:
    """Gives the delays between attempts, which double from `first` up to `longest` seconds."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = first
        self._longest = longest
        self._delay = first

    def next_delay(self) -> float:
        delay = self._delay
        self._delay = min(delay * 2, self._longest)
        return delay

    def reset(self) -> None:
        self._delay = self._first


class LogThrottle:
    """Lets each cause of an outage be logged once, and again every `reminder` seconds.

    With `spacing`, a further cause waits that long after the last line, and twice as long for each
    one after it. That bounds the log when the text of the error differs every time.
    """

    def __init__(self, reminder: float, clock: Callable[[], float], spacing: float = 0) -> None:
        self._reminder = reminder
        self._clock = clock
        self._spacing = spacing
        self._logged: dict[str, float] = {}

    def allows(self, cause: str) -> bool:
        """Tell whether to log this cause now. If so, it counts as logged."""
        now = self._clock()
        recent = {text: at for text, at in self._logged.items() if now - at < self._reminder}
        if cause in recent:
            return False
        if recent and self._spacing:
            gap = self._spacing * 2 ** (len(recent) - 1)
            if now < max(recent.values()) + gap:
                return False
        self._logged = recent | {cause: now}
        return True

    def reset(self) -> bool:
        """End the outage. Return whether it was logged, so that its end is worth a line too."""
        was_logged = bool(self._logged)
        self._logged = {}
        return was_logged
