"""Provides the methods of `Queue` that read tasks, and report on the queue."""

from __future__ import annotations

import builtins
import time
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Unpack

from queued.client import waiting
from queued.client.base import QueueBase, rules_of, schedules_of
from queued.domain.selection import Filters, Selection, check_id
from queued.domain.task import TaskRecord, Trial
from queued.errors import InvalidInput, TaskNotFound
from queued.parsing.times import Duration
from queued.payloads.values import check_integer, check_name, check_pattern
from queued.reports.overview import Grouping
from queued.reports.timings import Activity, ServiceTimings
from queued.reports.types import (
    AuditEntry,
    ErrorGroup,
    LimitStatus,
    LogLine,
    ProcessorStatus,
    QueueStatus,
    ScheduleStatus,
    TaskDetails,
)
from queued.store import activity, audit, timings
from queued.store.categories import pauses
from queued.store.queries import details, limit_list, scanning, search, status
from queued.store.tasks import logs

if TYPE_CHECKING:
    pass


class ReadingMethods(QueueBase):
    """Inspects a queue, and changes nothing."""

    def get(self, task_id: int) -> TaskRecord:
        check_id(task_id)
        with self._database.session() as session:
            task = search.task(session, task_id)
        if task is None:
            raise TaskNotFound(task_id)
        return task

    def document(self, task_id: int, name: str = "payload") -> str | None:
        """Return the text of a task's payload, meta_data or result, exactly as it is stored."""
        check_id(task_id)
        if name not in ("payload", "meta_data", "result"):
            raise InvalidInput(f"name must be payload, meta_data or result, not {name!r}")
        with self._database.session() as session:
            return search.document(session, task_id, name, any_size=True)

    def now(self) -> datetime:
        """Return the time on the database's clock, by which tasks are dated."""
        with self._database.session() as session:
            return datetime.fromtimestamp(session.now(), UTC)

    def list(
        self,
        *,
        limit: int | None = None,
        newest_first: bool = False,
        brief: bool = False,
        **filters: Unpack[Filters],
    ) -> builtins.list[TaskRecord]:
        """List tasks in order of id. The filters `after` and `before` give the next page.

        `brief` leaves out payload, meta_data and result, and cuts the error short.
        """
        selection = Selection.of(**filters)
        limit = None if limit is None else check_integer(limit, "limit", minimum=0)
        with self._database.session() as session:
            selection = scanning.without_payload(
                session, selection, limit=limit, newest_first=newest_first
            )
            columns = search.BRIEF if brief else search.RECORD
            return search.tasks(
                session, selection, limit, newest_first=newest_first, columns=columns
            )

    def count(self, **filters: Unpack[Filters]) -> int:
        selection = Selection.of(**filters)
        with self._database.session() as session:
            return scanning.count(session, selection)

    def wait(self, task_id: int, timeout: Duration | None = None) -> Any:
        """Return the task's result, once it is Complete. Raises TaskFailed or WaitTimeout."""
        pauses = waiting.pauses_until(timeout, task_id)
        while not waiting.is_wait_over(self._producer, task_id):
            time.sleep(next(pauses))
        return waiting.result_of(self.get(task_id))

    def history(self, task_id: int) -> builtins.list[Trial]:
        """List the task's failed and interrupted starts, oldest first."""
        waiting.has_ended(self._producer, task_id)  # It raises if there is no such task.
        with self._database.session() as session:
            return search.history(session, task_id)

    def logs(self, task_id: int, after: int | None = None) -> builtins.list[LogLine]:
        """List what a task has logged and printed, or only what came after the line `after`."""
        check_id(task_id)
        if after is None:
            waiting.has_ended(self._producer, task_id)  # It raises if there is no such task.
        elif isinstance(after, bool) or not isinstance(after, int) or not 0 <= after < 2**63:
            raise InvalidInput(f"after must be the id of a line, not {after!r:.60}")
        with self._database.session() as session:
            return logs.read(session, task_id, after or 0)

    def audit(
        self, task_id: int | None = None, *, limit: int = 100, before: int | None = None
    ) -> builtins.list[AuditEntry]:
        """List who has changed the queue, or one task, the newest first.

        `before` is the id of an entry, and gives the next page.
        """
        most = check_integer(limit, "limit", minimum=0)
        before = None if before is None else check_id(before)
        with self._database.session() as session:
            if task_id is None:
                return audit.newest(session, most, before)
            return audit.of_tasks(session, [check_id(task_id)], most, before)

    def details(self, task_id: int) -> TaskDetails:
        """Return the task with its history, progress and tree, and why it is not running."""
        check_id(task_id)
        database = self._database
        rules = rules_of(self)
        found = database.read(lambda s: details.details(s, rules, task_id))
        if found is None:
            raise TaskNotFound(task_id)
        return found

    def status(
        self, category: str | None = None, *, fold: Grouping = True, exact: bool = False
    ) -> QueueStatus:
        """Count the tasks per category.

        Many categories with one prefix share a line, unless `fold` is False. With "configured",
        there is a line per `[categories]` entry and one "other". Very many finished tasks are
        counted as of `finished_as_of`, unless `exact` is set.
        """
        category = None if category is None else check_pattern(category)
        rules = rules_of(self)
        if category is None and fold:
            return status.whole_status(self._database, rules, fold=fold, exact=exact)
        with self._database.session() as session:
            return status.status(session, rules, category, fold=fold)

    def errors(
        self, *, limit: int | None = None, **filters: Unpack[Filters]
    ) -> builtins.list[ErrorGroup]:
        """Group the tasks in Error by model and error_type, the largest group first."""
        selection = Selection.of(**filters)
        selection = replace(selection, statuses=selection.statuses or ("Error",))
        limit = None if limit is None else check_integer(limit, "limit", minimum=0)
        with self._database.session() as session:
            return search.errors(session, scanning.without_payload(session, selection), limit)

    def processors(self) -> builtins.list[ProcessorStatus]:
        with self._database.session() as session:
            return status.processor_statuses(session)

    def paused(self) -> builtins.list[str]:
        """List the names and patterns that are paused."""
        with self._database.session() as session:
            return pauses.all_patterns(session)

    def schedules(
        self,
        upcoming: int = 3,
        *,
        search: str | None = None,
        offset: int = 0,
        limit: int | None = None,
    ) -> builtins.list[ScheduleStatus]:
        """List the configuration's schedules and then the stored ones, with their next ticks.

        `search` is a part of the name, the model or the category, in any letter case.
        """
        return schedules_of(self).page(upcoming, search, offset, limit)

    def activity(self, buckets: int = 60, minutes_each: int = 1) -> builtins.list[Activity]:
        """Count recent outcomes, oldest first. Two days are kept."""
        check_integer(buckets, "buckets", minimum=1)
        check_integer(minutes_each, "minutes_each", minimum=1)
        if buckets * minutes_each > activity.KEPT_MINUTES:
            raise InvalidInput(
                f"activity is kept for {activity.KEPT_MINUTES} minutes; ask for less"
            )
        with self._database.session() as session:
            return activity.series(session, buckets, minutes_each)

    def totals(self) -> dict[str, Activity]:
        """Count all outcomes ever, by category pattern. `cleanup` does not lower the counts."""
        with self._database.session() as session:
            return activity.totals(session)

    def timings(self, minutes: int | None = None, *, ago: int = 0) -> builtins.list[ServiceTimings]:
        """Return each service's times: of all time, or of so many minutes, `ago` minutes ago.

        Minutes are rounded to tens, and two days are kept.
        """
        minutes = None if minutes is None else check_integer(minutes, "minutes", minimum=1)
        ago = check_integer(ago, "ago", minimum=0)
        with self._database.session() as session:
            return timings.read(session, minutes, ago)

    def limits(self, *, search: str | None = None, limit: int = 1000) -> builtins.list[LimitStatus]:
        """List the limits, and up to `limit` allowances that are in use or have values.

        `search` is a part of a limit's name or of a key.
        """
        rules, most = rules_of(self), check_integer(limit, "limit", minimum=0)
        wanted = check_name(search, "search") if search else ""
        return self._database.read(lambda session: limit_list.read(session, rules, wanted, most))
