"""Defines the methods of `Queue` by which an operator changes tasks and processors."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Unpack

from queued.client import reloading
from queued.client.base import QueueBase, rules_of
from queued.domain.selection import Filters, Selection
from queued.errors import InvalidInput, Refused
from queued.formatting import counted, printable
from queued.parsing.times import Duration, Moment, parse_duration, parse_past
from queued.payloads.keys import Change, rewritten
from queued.payloads.values import check_name
from queued.reports.types import Changes, Edits, Reload
from queued.store.categories import blocking, hints
from queued.store.queries import finished
from queued.store.session import Session
from queued.store.tasks import bulk, editing, pruning


class Changing(QueueBase):
    """Retries, cancels, edits, pauses and deletes tasks, and reloads processors."""

    def retry(
        self,
        ids: int | Iterable[int] | None = None,
        *,
        all: bool = False,
        dry_run: bool = False,
        from_start: bool = False,
        connection: Any = None,
        **filters: Unpack[Filters],
    ) -> Changes:
        """Run tasks again with a fresh set of trials. Without ids or a status: those in Error.

        They keep their checkpoints, unless they are Complete or `from_start` is set. A Complete
        task without children is skipped, unless `from_start` is set or `status` names Complete.
        """
        selection = Selection.of(ids, **filters).required("retry", unless=all)
        if selection.ids is None and selection.statuses is None:
            selection = replace(selection, statuses=("Error",))
        repeat_complete = from_start or "Complete" in (selection.statuses or ())
        replay = bulk.replay(from_start=from_start, repeat_complete=repeat_complete)
        return self._apply(replay, selection, dry_run, connection)

    def cancel(
        self,
        ids: int | Iterable[int] | None = None,
        *,
        all: bool = False,
        dry_run: bool = False,
        connection: Any = None,
        **filters: Unpack[Filters],
    ) -> Changes:
        """Cancel tasks that are unfinished or in Error, with their descendants."""
        selection = Selection.of(ids, **filters).required("cancel", unless=all)
        return self._apply(bulk.CANCEL, selection, dry_run, connection)

    def edit(
        self,
        change: Change,
        ids: int | Iterable[int] | None = None,
        *,
        all: bool = False,
        dry_run: bool = False,
        connection: Any = None,
        **filters: Unpack[Filters],
    ) -> Edits:
        """Give tasks that are Pending, in Error or Cancelled the payload that `change` returns.

        If it raises for any task, or returns what cannot be a payload, none is changed.
        """
        if not callable(change):
            raise InvalidInput("edit takes a function first, which maps a payload to a new one")
        selection = Selection.of(ids, **filters).required("edit", unless=all)
        rewrite = partial(rewritten, change)
        if connection is None:
            return editing.apply(self._database, selection, rewrite, dry_run=dry_run)
        with self._producer.borrow(connection) as session:
            database = self._producer.database
            return editing.apply(database, selection, rewrite, dry_run=dry_run, within=session)

    def reload(
        self, name: str | None = None, *, wait: bool = False, timeout: Duration = "15m"
    ) -> list[Reload]:
        """Ask the live processors, or those of one name, to load new code and settings."""
        seconds = parse_duration(timeout)
        return reloading.reload(self._database, name, wait=seconds if wait else None)

    def pause(self, category: str) -> bool:
        """Start no more tasks in a category or prefix. False if it was paused already."""
        check_name(category, "category")
        return self._producer.write(lambda session: blocking.pause(session, category))

    def resume(self, category: str) -> list[str]:
        """Lift every pause that the name or prefix covers, and return them."""
        check_name(category, "category")

        def lift(session: Session) -> list[str]:
            lifted = blocking.resume(session, category)
            hints.add_resumed(session, rules_of(self, session), lifted)
            return lifted

        return self._producer.write(lift)

    def cleanup(self, older_than: Moment | timedelta, *, dry_run: bool = False) -> int:
        """Delete the trees that finished before an age or a date. Returns the number of tasks."""
        database = self._database
        with database.session() as session:
            now = datetime.fromtimestamp(session.now(), UTC)
        cutoff = parse_past(older_than, now).timestamp()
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
        self, action: bulk.BulkOperation, selection: Selection, dry_run: bool, connection: Any
    ) -> Changes:
        if connection is not None:
            database = self._producer.database
            with self._producer.borrow(connection) as session:
                rules = rules_of(self, session)
                return bulk.apply(
                    database, rules, action, selection, dry_run=dry_run, within=session
                )
        changes = bulk.apply(self._database, rules_of(self), action, selection, dry_run=dry_run)
        if not dry_run:
            self._producer.notifier.committed()
        return changes
