"""Draws the progress bar of `--stop-when-empty` on a terminal."""

import os
from typing import Any

from queued.domain.execution import CLEANUP
from queued.domain.task import is_final
from queued.parsing.patterns import END, span
from queued.processor.background.threads import BackgroundThreads
from queued.processor.dispatch.cycle import CycleResult
from queued.processor.settings import Options
from queued.store.categories import lanes
from queued.store.database import Database

_RECOUNT_INTERVAL = 2.0


class ProgressBar:
    """Shows how many tasks are done, of those that were or are ready."""

    def __init__(self, options: Options) -> None:
        self._is_wanted = options.stop_when_empty and not options.quiet and os.isatty(2)
        self._spans = [span(pattern) for pattern in options.categories] or [("", END)]
        self._bar: Any = None
        self._done = self._total = 0

    def start(self, threads: BackgroundThreads, database: Database) -> None:
        if not self._is_wanted:
            return
        from rich import console, progress

        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console.Console(stderr=True, soft_wrap=True),
            redirect_stdout=False,
        )
        self._row = self._bar.add_task("", total=None)
        self._bar.start()
        threads.repeat("progress", lambda: self._recount(database))

    def advance(self, result: CycleResult) -> None:
        if self._bar:
            self._done += len(result.applied.completed) + sum(
                change.phase != CLEANUP and is_final(change.status, change.retry_in)
                for change in result.applied.changes
            )
            self._show(max(self._total, self._done))

    def close(self) -> None:
        if self._bar:
            self._show(self._done)
            self._bar.stop()
            self._bar = None

    def _recount(self, database: Database) -> float:
        """Count the ready tasks again: tasks add children, and producers go on adding."""
        with database.session() as session:
            waiting = sum(lanes.count_ready(session, *each) for each in self._spans)
        self._total = max(self._total, self._done + waiting)
        return _RECOUNT_INTERVAL

    def _show(self, total: int) -> None:
        self._bar.update(self._row, completed=self._done, total=total)
