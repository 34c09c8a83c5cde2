"""Reports outcomes in the same way for the daemon and the in-process Processor."""

from typing import Any

from queued.domain.batch import StatusChange
from queued.logs import gathered
from queued.processor.dispatch.cycle import CycleResult
from queued.processor.reporting import outcome_log
from queued.processor.reporting.final_errors import FinalErrorLog
from queued.processor.reporting.metrics import MetricsBuffer
from queued.processor.results import ResultBuffer
from queued.store.database import Database


class Reporter:
    """Logs and counts outcomes and, with tracing on, ends their spans."""

    def __init__(
        self, database: Database, log: Any, *, quiet: bool, tracing: bool, is_daemon: bool
    ) -> None:
        self.metrics = MetricsBuffer()
        self.tracing = None
        if tracing:
            from queued.processor.reporting.tracing import TracingBuffer

            self.tracing = TracingBuffer(database, log, is_daemon=is_daemon)
        # The processor must use this buffer, because a span ends when its outcome is put there.
        self.results = ResultBuffer() if self.tracing is None else self.tracing
        self.final_errors: FinalErrorLog | None = None
        self._log = log
        self._quiet = quiet

    def report_cycle(self, result: CycleResult) -> None:
        log = self._log if self.tracing is None else self.tracing.cycle_log()
        with gathered():
            outcome_log.log_cycle(log, result, quiet=self._quiet)
        self.metrics.add_cycle(result)
        if self.final_errors:
            self.final_errors.add(result.applied.changes)

    def log_takeover(self, changes: list[StatusChange]) -> None:
        """Log what a takeover has changed. Any thread may call it."""
        log = self._log if self.tracing is None else self.tracing.record_takeover(changes)
        outcome_log.log_changes(log, changes)
        if self.final_errors:
            self.final_errors.add(changes)

    def close(self) -> None:
        """Send the last spans and errors."""
        if self.final_errors:
            self.final_errors.close()
        if self.tracing is not None:
            self.tracing.close()
