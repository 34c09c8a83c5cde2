"""Provides the methods of `Queue` that operators change it with."""

from __future__ import annotations

import builtins
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from queued.client import limits, waiting
from queued.client.base import QueueBase, rules_of, schedules_of
from queued.client.overloads import typed_as_schedule
from queued.domain.audit import action_of, selection_text
from queued.domain.limit import Limit
from queued.domain.selection import Filters, Selection
from queued.errors import InvalidInput, Refused
from queued.formatting import counted, printable, utc
from queued.parsing.times import Duration, Moment, from_epoch, parse_duration, parse_past
from queued.payloads.keys import Change, rewritten
from queued.payloads.values import check_name, dump_json
from queued.reports.types import (
    Changes,
    Edits,
    Reload,
)
from queued.store import signals
from queued.store.audit import Recorder
from queued.store.categories import blocks, limit_values, pauses
from queued.store.queries import finished
from queued.store.session import Session
from queued.store.tasks import bulk, editing, pruning, timers

if TYPE_CHECKING:
    from zoneinfo import ZoneInfo


T = TypeVar("T")


class ControlMethods(QueueBase):
    """Changes tasks, schedules, limits and processors. With `by` or `reason`, it records that."""

    def retry(
        self,
        ids: int | Iterable[int] | None = None,
        *,
        all: bool = False,
        dry_run: bool = False,
        from_start: bool = False,
        connection: Any = None,
        by: str | None = None,
        reason: str | None = None,
        **filters: Unpack[Filters],
    ) -> Changes:
        """Run tasks again with a fresh set of trials. Without ids or a status: those in Error.

        They keep their checkpoints, unless they are Complete or `from_start` is set. A Complete
        task without children is skipped, unless `from_start` is set or `status` names Complete.
        """
        selection = Selection.of(ids, **filters).required("retry", unless=all)
        recorder = _recorder(by, reason, "retry", selection_text(selection.ids, filters))
        if selection.ids is None and selection.statuses is None:
            selection = replace(selection, statuses=("Error",))
        repeat_complete = from_start or "Complete" in (selection.statuses or ())
        replay = bulk.replay(from_start=from_start, repeat_complete=repeat_complete)
        return self._apply(replay, selection, dry_run, connection, recorder)

    def cancel(
        self,
        ids: int | Iterable[int] | None = None,
        *,
        all: bool = False,
        dry_run: bool = False,
        connection: Any = None,
        by: str | None = None,
        reason: str | None = None,
        **filters: Unpack[Filters],
    ) -> Changes:
        """Cancel tasks that are unfinished or in Error, with their descendants."""
        selection = Selection.of(ids, **filters).required("cancel", unless=all)
        recorder = _recorder(by, reason, "cancel", selection_text(selection.ids, filters))
        return self._apply(bulk.CANCEL, selection, dry_run, connection, recorder)

    def edit(
        self,
        change: Change,
        ids: int | Iterable[int] | None = None,
        *,
        all: bool = False,
        dry_run: bool = False,
        connection: Any = None,
        by: str | None = None,
        reason: str | None = None,
        **filters: Unpack[Filters],
    ) -> Edits:
        """Give tasks that are Pending, in Error or Cancelled the payload that `change` returns.

        If it raises for any task, or returns what cannot be a payload, none is changed.
        """
        if not callable(change):
            raise InvalidInput("edit takes a function first, which maps a payload to a new one")
        selection = Selection.of(ids, **filters).required("edit", unless=all)
        rewrite = partial(rewritten, change)
        recorder = _recorder(by, reason, "edit", selection_text(selection.ids, filters))
        apply = partial(editing.apply, dry_run=dry_run, recorder=recorder)
        if connection is None:
            return apply(self._database, selection, rewrite)
        with self._producer.borrow(connection) as session:
            return apply(self._producer.database, selection, rewrite, within=session)

    def reload(
        self,
        name: str | None = None,
        *,
        wait: bool = False,
        timeout: Duration = "15m",
        by: str | None = None,
        reason: str | None = None,
    ) -> builtins.list[Reload]:
        """Ask the live processors, or those of one name, to load new code and settings."""
        seconds = parse_duration(timeout)
        recorder = _recorder(by, reason, "reload", name or "all processors")
        return waiting.reload(self._database, name, recorder, wait=seconds if wait else None)

    def pause(self, category: str, *, by: str | None = None, reason: str | None = None) -> bool:
        """Start no more tasks in a category or prefix. False if it was paused already."""
        check_name(category, "category")
        recorder = _recorder(by, reason, "pause", category, category)
        return self._write(None, recorder, lambda session: pauses.pause(session, category))

    def resume(
        self, category: str, *, by: str | None = None, reason: str | None = None
    ) -> builtins.list[str]:
        """Lift every pause that the name or prefix covers, and return them."""
        check_name(category, "category")

        def lift(session: Session) -> builtins.list[str]:
            lifted = pauses.lift(session, category)
            blocks.unpark(session, lifted)
            return lifted

        return self._write(None, _recorder(by, reason, "resume", category, category), lift)

    def signal(
        self,
        name: str,
        value: object = None,
        *,
        connection: Any = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> bool:
        """Send a signal to every task that waits for it, now or later. False if it was sent."""
        name = check_name(name, "the name of a signal")
        text, action = dump_json(value, "the signal's value"), action_of(by, reason, "signal", name)
        if action is None:
            return self._producer.signal(name, text, connection)
        recorder = Recorder(action)

        def send(session: Session) -> bool:
            if is_new := signals.add(session, name, text, None):
                recorder.note_signal(session, name)
            return is_new

        return self._producer.write_on(connection, send)

    @typed_as_schedule
    def schedule(
        self,
        name: str,
        cron: str,
        model: Any,
        payload: object = None,
        *,
        run_category: str | None = None,
        timezone: str | ZoneInfo | None = None,
        connection: Any = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> None:
        """Store a schedule, or replace the one of that name.

        The zone is UTC unless given. Under Django it is the stored one, or else TIME_ZONE.
        """
        from queued.client.scheduling import new_schedule

        task = {"model": model, "payload": payload, "run_category": run_category}
        implied = self.config.framework_zone if timezone is None else None
        schedule = new_schedule(name, cron, implied or timezone, **task)
        subject = f"{schedule.name}: {schedule.model} at {schedule.cron}"
        recorder = _recorder(by, reason, "schedule", subject)
        schedules_of(self).store(schedule, connection, recorder, keeps_zone=bool(implied))

    def unschedule(
        self, name: str, *, connection: Any = None, by: str | None = None, reason: str | None = None
    ) -> bool:
        """Remove a stored schedule. False if there was none."""
        name = check_name(name, "a schedule's name")
        return schedules_of(self).remove(
            name, connection, _recorder(by, reason, "unschedule", name)
        )

    def run_schedule(self, name: str, *, by: str | None = None, reason: str | None = None) -> int:
        """Add a schedule's task now and return its id, or that of its unfinished last task."""
        name = check_name(name, "a schedule's name")
        return schedules_of(self).run_now(name, _recorder(by, reason, "run_schedule", name))

    def set_limit(
        self,
        name: str,
        key: str | None = None,
        *,
        rate: str | None = None,
        running: int | None = None,
        connection: Any = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> None:
        """Give a limit, or the allowance of the category `key`, values that win over the file's."""
        values = limits.checked_values(rate, running)
        subject = limits.described(name, key, values)

        def store(session: Session) -> bool:
            limit_values.store(session, *self._find_limit(session, name, key), values)
            return True

        self._write(connection, _recorder(by, reason, "set_limit", subject, key), store)

    def reset_limit(
        self,
        name: str,
        key: str | None = None,
        *,
        connection: Any = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> bool:
        """Go back to the file's values, and lift a closure. False if there was neither."""

        def reset(session: Session) -> bool:
            if has_changed := limit_values.reset(session, *self._find_limit(session, name, key)):
                timers.end_closing_snoozes(session)
            return has_changed

        subject = limits.described(name, key)
        return self._write(connection, _recorder(by, reason, "reset_limit", subject, key), reset)

    def cleanup(
        self,
        older_than: Moment | timedelta,
        *,
        dry_run: bool = False,
        by: str | None = None,
        reason: str | None = None,
    ) -> int:
        """Delete the trees that finished before an age or a date. Returns the number of tasks."""
        database = self._database
        with database.session() as session:
            now = datetime.fromtimestamp(session.now(), UTC)
        cutoff = parse_past(older_than, now).timestamp()
        recorder = _recorder(
            by, reason, "cleanup", f"what finished before {utc(from_epoch(cutoff))}"
        )
        if not dry_run and (by or reason):
            database.write(recorder.note)  # First, since it deletes in many transactions.
        deleted = 0
        refused: dict[int, Refused] = {}
        for count in pruning.delete_finished(database, cutoff, dry_run=dry_run, refused=refused):
            deleted += count
            if not dry_run:
                database.yield_write_lock()
        if deleted and not dry_run:
            database.write(finished.forget)
        if refused:
            root, error = next(iter(refused.items()))
            logging.getLogger("queued").warning(
                "Kept %s that cannot be deleted, such as that of task %d: %s",
                counted(len(refused), "tree"),
                root,
                printable(str(error)),
            )
        return deleted

    def _apply(
        self,
        action: bulk.BulkOperation,
        selection: Selection,
        dry_run: bool,
        connection: Any,
        recorder: Recorder,
    ) -> Changes:
        if connection is not None:
            database = self._producer.database
            with self._producer.borrow(connection) as session:
                rules = rules_of(self, session)
                return bulk.apply(
                    database,
                    rules,
                    action,
                    selection,
                    dry_run=dry_run,
                    recorder=recorder,
                    within=session,
                )
        changes = bulk.apply(
            self._database, rules_of(self), action, selection, dry_run=dry_run, recorder=recorder
        )
        if not dry_run:
            self._producer.notifier.committed()
        return changes

    def _find_limit(self, session: Session, name: str, key: str | None) -> tuple[Limit, str]:
        own = [self.config.rules()] if self._has_config else []
        return limits.find([rules_of(self, session), *own], name, key)

    def _write(self, connection: Any, recorder: Recorder, change: Callable[[Session], T]) -> T:
        """Make a change, and record it if it returns a true value."""

        def write(session: Session) -> T:
            if result := change(session):
                recorder.note(session)
            return result

        return self._producer.write_on(connection, write)


def _recorder(
    by: str | None, reason: str | None, action: str, subject: str, category: str | None = None
) -> Recorder:
    return Recorder(action_of(by, reason, action, subject, category))
