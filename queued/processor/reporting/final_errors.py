"""Tells the application's own `logging` set-up of final errors, as Django's ADMINS need."""

import logging
import threading
from collections.abc import Iterable

from queued.domain.batch import StatusChange
from queued.formatting import counted, first_line
from queued.logs import make_logger
from queued.processor.background.threads import BackgroundThreads

_PAUSE_SECONDS = 1.0
_CLOSING_SECONDS = 10.0


class FinalErrorLog:
    """Logs on a thread of its own, since a handler may wait for a mail server.

    Tasks that fail alike in the meantime share one record, so a burst sends few mails.
    """

    def __init__(self, logger: str, threads: BackgroundThreads) -> None:
        self._logger = logging.getLogger(logger)
        self._lock = threading.Lock()
        self._sending = threading.Lock()
        # By model and error_type: the first that waits, and how many do.
        self._waiting: dict[tuple[str, str | None], tuple[StatusChange, int]] = {}
        threads.repeat("errors", self._send)

    def add(self, changes: Iterable[StatusChange]) -> None:
        with self._lock:
            for change in (each for each in changes if each.is_final_error):
                key = change.model, change.outcome.error_type
                first, count = self._waiting.get(key, (change, 0))
                self._waiting[key] = first, count + 1

    def close(self) -> None:
        last = threading.Thread(target=self._send, daemon=True)
        last.start()
        last.join(_CLOSING_SECONDS)

    def _send(self) -> float:
        with self._sending:
            with self._lock:
                waiting, self._waiting = self._waiting, {}
            for change, count in waiting.values():
                try:
                    self._logger.handle(self._record(change, count - 1))
                except Exception as error:
                    reason = f"{type(error).__name__}: {error}"
                    make_logger().warning("final error not reported", id=change.id, reason=reason)
        return _PAUSE_SECONDS

    def _record(self, change: StatusChange, others: int) -> logging.LogRecord:
        error_type, error = change.outcome.error_type, change.outcome.error
        more = f", and so have {counted(others, 'more task')}" if others else ""
        message = f"Task {change.id} ({change.model}) has failed for good{more}"
        fields = {"name": self._logger.name, "levelno": logging.ERROR, "levelname": "ERROR"}
        fields |= {"msg": f"{message}: {error_type}: {first_line(error)}", "stack_info": error}
        return logging.makeLogRecord(fields | {"task_id": change.id})
