"""Passes what a running task logs and prints to its channel, to be kept with the task.

Records are taken where `logging` hands them to the handlers, so an application's own set-up neither
loses nor repeats any.
"""

from __future__ import annotations

import io
import logging
import os
import threading
import time
from collections.abc import Callable, MutableMapping
from functools import cache, wraps
from typing import TYPE_CHECKING, Any

from queued.domain.task_log import Logged, shortened
from queued.logs.handler import add_task_id

if TYPE_CHECKING:
    from queued.services.context import ExecutionContext

_FORMATTER = logging.Formatter()


class _Writing(threading.local):
    """Marks a thread that is writing a line elsewhere, which must not be kept a second time."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


not_kept = _Writing()


def _is_kept(context: ExecutionContext) -> bool:
    is_running = not context.has_ended and context.pid == os.getpid()
    return is_running and context.channel.keeps_logs and not not_kept.depth


def _keep(context: ExecutionContext, level: str, data: bytes) -> None:
    context.channel.keep(Logged(context.row.id, time.time(), level, shortened(data)))


def _keep_text(context: ExecutionContext, level: str, describe: Callable[[], str]) -> None:
    """Keep a line. One that cannot be formatted is left to the handlers to report."""
    try:
        with not_kept:
            text = describe()
    except Exception:
        return
    _keep(context, level, text.encode(errors="backslashreplace"))


def _line(message: object, fields: MutableMapping[str, Any], trace: str | None) -> str:
    text = " ".join([str(message), *(f"{key}={value!r}" for key, value in fields.items())])
    return f"{text}\n{trace}" if trace else text


@cache
def capture_records(context_here: Callable[[], ExecutionContext | None]) -> None:
    """Keep the records from INFO up with the running task, and give every record its `task_id`."""
    call_handlers, handle = logging.Logger.callHandlers, logging.Handler.handle

    @wraps(call_handlers)
    def call_and_keep(self: logging.Logger, record: logging.LogRecord) -> None:
        context = context_here()
        add_task_id(record, context.row.id if context else None)
        call_handlers(self, record)
        # Only now, since a handler's filter may take a secret out of the record.
        if context and record.levelno >= logging.INFO and _is_kept(context):
            _keep_text(context, record.levelname.lower(), lambda: _describe(record))

    @wraps(handle)
    def handle_once(self: logging.Handler, record: logging.LogRecord) -> Any:
        with not_kept:
            return handle(self, record)

    logging.Logger.callHandlers = call_and_keep  # type: ignore[method-assign]
    logging.Handler.handle = handle_once  # type: ignore[method-assign]


def _describe(record: logging.LogRecord) -> str:
    """Leave `extra` out, since an application's format may never show what is in there."""
    trace = record.exc_text or (record.exc_info and _FORMATTER.formatException(record.exc_info))
    return _line(record.getMessage(), {}, trace or record.stack_info)


def task_logger(context: ExecutionContext, target: Any) -> Any:
    """Return a structlog logger whose lines are kept with a task, and also go to `target`."""
    import structlog

    def describe(event: MutableMapping[str, Any]) -> str:
        fields = structlog.processors.format_exc_info(None, "", dict(event))
        message, trace = fields.pop("event", ""), fields.pop("exception", None)
        return _line(message, fields, trace)

    def keep_and_forward(_: object, level: str, event: MutableMapping[str, Any]) -> Any:
        if level != "debug" and _is_kept(context):
            _keep_text(context, level, lambda: describe(event))
        with not_kept:
            getattr(target, level)(event.pop("event", None), **event)
        raise structlog.DropEvent

    return structlog.make_filtering_bound_logger(logging.DEBUG)(None, [keep_and_forward], {})  # type: ignore[call-arg]


class CapturedOutput(io.BufferedWriter):
    """Writes to stdout or stderr, and keeps a copy with the task that is printing."""

    def __init__(
        self, fd: int, level: str, context_here: Callable[[], ExecutionContext | None]
    ) -> None:
        super().__init__(io.FileIO(fd, "w", closefd=False))
        self._level = level
        self._context_here = context_here

    def write(self, data: Any) -> int:
        if data and (context := self._context_here()) and _is_kept(context):
            _keep(context, self._level, bytes(data))
        return super().write(data)
