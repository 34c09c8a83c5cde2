"""Forwards the standard library's log records to structlog, so that all lines have one format."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

# What `extra=` cannot add to a line: a record's own attributes, and the keys of ours.
_RESERVED = {*vars(logging.makeLogRecord({})), "message", "asctime", "self", "logger"}
_RESERVED |= {"event", "level", "timestamp", "id", "model", "category", "trial", "_is_task_id_ours"}


def add_task_id(record: logging.LogRecord, task_id: int | None) -> None:
    """Give a record the attribute `task_id` for an application's formats, unless it has its own."""
    if "task_id" not in vars(record):
        vars(record).update(task_id=task_id, _is_task_id_ours=True)


class StructlogHandler(logging.Handler):
    """Passes the standard library's records to whichever structlog logger `target` gives."""

    def __init__(self, target: Callable[[], Any]) -> None:
        super().__init__()
        self._target = target

    def emit(self, record: logging.LogRecord) -> None:
        try:
            level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
            details = {key: value for key, value in vars(record).items() if key not in _RESERVED}
            if "_is_task_id_ours" in vars(record):
                del details["task_id"]
            if record.exc_info:
                details["exc_info"] = record.exc_info
            self._target().log(level, record.getMessage(), logger=record.name, **details)
        except Exception:
            self.handleError(record)


def forward_by_default(target: Callable[[], Any]) -> None:
    """Forward records from INFO up, and warnings, until the application sets logging up itself.

    `logging.basicConfig` does nothing once the root logger has a handler, so it is wrapped to
    overlook this one.
    """
    root = logging.root
    ours = StructlogHandler(target)
    basic_config = logging.basicConfig
    basic_config(level=logging.INFO, handlers=[ours])
    logging.captureWarnings(True)

    @wraps(basic_config)
    def configure(**options: Any) -> None:
        given = {name for name, value in options.items() if value is not None}
        if root.handlers != [ours] or options.get("force"):
            basic_config(**options)
        elif given <= {"level", "force"}:
            root.setLevel(options["level"] if "level" in given else root.level)
        else:
            root.removeHandler(ours)
            try:
                basic_config(**options)
            finally:
                # A file does not replace the processor's log, but it alone gets the debug records.
                if "filename" in given or not root.handlers:
                    ours.setLevel(logging.INFO)
                    root.addHandler(ours)

    logging.basicConfig = configure
