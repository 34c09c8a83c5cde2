"""Forwards the standard library's log records to structlog, so that all lines have one format."""

import logging
from collections.abc import Callable
from typing import Any

# What `extra=` cannot add to a line: a record's own attributes, and the keys of ours.
_RESERVED = {*vars(logging.makeLogRecord({})), "message", "asctime", "self", "logger"}
_RESERVED |= {"event", "level", "timestamp", "id", "model", "category", "trial"}


class StructlogHandler(logging.Handler):
    """Passes the standard library's records to whichever structlog logger `target` gives."""

    def __init__(self, target: Callable[[], Any]) -> None:
        super().__init__()
        self._target = target

    def emit(self, record: logging.LogRecord) -> None:
        try:
            level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
            details = {key: value for key, value in vars(record).items() if key not in _RESERVED}
            if record.exc_info:
                details["exc_info"] = record.exc_info
            self._target().log(level, record.getMessage(), logger=record.name, **details)
        except Exception:
            self.handleError(record)
