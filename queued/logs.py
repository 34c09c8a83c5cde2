"""Logs go to stderr: readable on a terminal, one JSON object per line otherwise."""

import sys
from collections.abc import MutableMapping
from typing import Any

# The standard library's levels. Importing it would slow `queue --help`.
_INFO, _WARNING = 20, 30

_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}
_CONTROLS |= {code: f"\\u{code:04x}" for code in (*range(0x202A, 0x202F), *range(0x2066, 0x206A))}
_CONTROLS_BUT_LINES = _CONTROLS | {ord("\n"): "\n", ord("\t"): "\t"}


def printable(text: str, *, lines: bool = False) -> str:
    """Text that cannot steer a terminal: control characters are shown as escapes."""
    escaped = text.translate(_CONTROLS_BUT_LINES if lines else _CONTROLS)
    return escaped.encode(errors="backslashreplace").decode()


class _Stderr:
    """Looks the stream up each time: a progress bar or a service may have replaced it."""

    def msg(self, line: str) -> None:
        try:
            sys.stderr.write(line + "\n")
            sys.stderr.flush()
        except (OSError, ValueError, AttributeError):
            pass  # A full disk or a closed pipe must not stop the work.

    debug = info = warning = error = critical = exception = msg


def _escape(_logger: object, _level: str, event: MutableMapping[str, Any]) -> Any:
    return {
        key: printable(value, lines=key == "exception") if isinstance(value, str) else value
        for key, value in event.items()
    }


def make_logger(*, quiet: bool = False) -> Any:
    """A structlog logger that leaves the application's own structlog configuration alone."""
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
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            *rendering,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(_WARNING if quiet else _INFO),
    ).bind()
