"""Provides `Queue`, the client that applications and the command line use."""

from __future__ import annotations

import builtins
import logging
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from queued.client import limits, waiting
from queued.client.overloads import typed_as_add, typed_as_schedule
from queued.client.producer import Producer
from queued.domain.limit import Limit
from queued.domain.message import new_message
from queued.domain.new_task import TaskOptions, new_task
from queued.domain.rules import Rules
from queued.domain.selection import Filters, Selection, check_id
from queued.domain.task import TaskRecord, Trial
from queued.errors import InvalidInput, Refused, TaskNotFound
from queued.formatting import counted, printable
from queued.parsing.times import Duration, Moment, parse_duration, parse_past
from queued.payloads.keys import Change, rewritten
from queued.payloads.values import check_integer, check_name, check_pattern, dump_json
from queued.reports.overview import Grouping
from queued.reports.types import (
    Activity,
    Changes,
    Edits,
    ErrorGroup,
    LimitStatus,
    ProcessorStatus,
    QueueStatus,
    Reload,
    ScheduleStatus,
    ServiceTimings,
    TaskDetails,
)
from queued.store import activity, shared_rules, timings
from queued.store.categories import blocks, limit_values, pauses
from queued.store.database import Database
from queued.store.queries import details, finished, limit_list, scanning, search, status
from queued.store.session import Session
from queued.store.tasks import bulk, editing, pruning

if TYPE_CHECKING:
    from zoneinfo import ZoneInfo

    from sqlalchemy import URL, Engine

    from queued.client.scheduling import Schedules
    from queued.config import Config


class Queue:
    """Adds, inspects, retries, cancels and pauses tasks.

    It connects on first use, and is safe across threads and across fork.
    """

    def __init__(
        self,
        target: str | URL | Engine,
        *,
        schema: str | None = None,
        auto_migrate: bool = True,
        notify: bool = True,
        tracing: bool = False,
    ) -> None:
        self._settings = {"schema": schema, "auto_migrate": auto_migrate, "notify": notify}
        database = Database(target, schema, notify=notify)
        self._producer = Producer(database, auto_migrate=auto_migrate)
        if tracing:
            self._settings["tracing"] = True
            self._producer.start_tracing()

    @classmethod
    def from_config(
        cls, path: str | os.PathLike[str] | Config | None = None, database_url: str | None = None
    ) -> Self:
        """Open the queue that the `queue` command would use, given the same file and URL."""
        from queued.config import Config, load_config

        config = path if isinstance(path, Config) else load_config(path, database_url)
        queue = cls(
            config.url,
            schema=config.schema_name,
            auto_migrate=config.auto_migrate,
            notify=config.notify,
        )
        queue.config = config
        if config.tracing:
            queue._producer.start_tracing()
        if config.rabbitmq:
            queue._producer.notifier.fall_back_on(config.rabbitmq)
        return queue

    @cached_property
    def config(self) -> Config:
        """Return the configuration that it was made from, or else the defaults."""
        from queued.config import Config

        url = self._producer.database.url_text()
        return Config.model_validate({"database_url": url, **self._settings})

    def close(self) -> None:
        """Close its connections. A later call opens new ones."""
        self._producer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Queue {self._producer.database}>"

    # Adding tasks, messages, signals and schedules

    @typed_as_add
    def add(
        self,
        model: Any,
        payload: object = None,
        *,
        connection: Any = None,
        **options: Unpack[TaskOptions],
    ) -> int:
        """Add a task and return its id, or that of the task that holds its `unique_key`."""
        task = new_task({"model": model, "payload": payload, **options})
        return self._producer.add(task, connection)

    def add_many(
        self, tasks: Iterable[Mapping[str, Any]], *, connection: Any = None
    ) -> builtins.list[int]:
        """Add all of the tasks or none, and return their ids in order."""
        return self._producer.add_many(tasks, connection)

    def add_stream(self, tasks: Iterable[Mapping[str, Any]]) -> int:
        """Add all of the tasks or none, in constant memory. Returns how many it was given."""
        return self._producer.add_stream(tasks)

    def publish(self, routing_key: str, body: object, *, connection: Any = None) -> str:
        """Store a message for RabbitMQ, which a processor sends. Returns its message id."""
        message = new_message(routing_key, body)
        self._producer.publish(message, connection)
        return message.message_id

    def signal(self, name: str, value: object = None, *, connection: Any = None) -> bool:
        """Send a signal to every task that waits for it, now or later. False if it was sent."""
        name = check_name(name, "the name of a signal")
        return self._producer.signal(name, dump_json(value, "the signal's value"), connection)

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
    ) -> None:
        """Store a schedule, or replace the one of that name.

        The zone is UTC unless given. Under Django it is the stored one, or else TIME_ZONE.
        """
        from queued.client.scheduling import new_schedule

        task = {"model": model, "payload": payload, "run_category": run_category}
        implied = self.config.framework_zone if timezone is None else None
        schedule = new_schedule(name, cron, implied or timezone, **task)
        self._schedules().store(schedule, connection, keeps_zone=bool(implied))

    def unschedule(self, name: str, *, connection: Any = None) -> bool:
        """Remove a stored schedule. False if there was none."""
        return self._schedules().remove(name, connection)

    def run_schedule(self, name: str) -> int:
        """Add a schedule's task now and return its id, or that of its unfinished last task."""
        return self._schedules().run_now(name)

    # Reading tasks, and reporting on the queue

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
        return self._schedules().page(upcoming, search, offset, limit)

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

    # Changing tasks and processors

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
    ) -> builtins.list[Reload]:
        """Ask the live processors, or those of one name, to load new code and settings."""
        seconds = parse_duration(timeout)
        return waiting.reload(self._database, name, wait=seconds if wait else None)

    def pause(self, category: str) -> bool:
        """Start no more tasks in a category or prefix. False if it was paused already."""
        check_name(category, "category")
        return self._producer.write(lambda session: pauses.pause(session, category))

    def resume(self, category: str) -> builtins.list[str]:
        """Lift every pause that the name or prefix covers, and return them."""
        check_name(category, "category")

        def lift(session: Session) -> builtins.list[str]:
            lifted = pauses.lift(session, category)
            blocks.unpark(session, lifted)
            return lifted

        return self._producer.write(lift)

    def set_limit(
        self,
        name: str,
        key: str | None = None,
        *,
        rate: str | None = None,
        running: int | None = None,
        connection: Any = None,
    ) -> None:
        """Give a limit, or the allowance of the category `key`, values that win over the file's."""
        values = limits.checked_values(rate, running)

        def store(session: Session) -> None:
            limit_values.store(session, *self._find_limit(session, name, key), values)

        self._producer.write_on(connection, store)

    def reset_limit(self, name: str, key: str | None = None, *, connection: Any = None) -> bool:
        """Go back to the file's values, and lift a closure. False if there was neither."""
        return self._producer.write_on(
            connection,
            lambda session: limit_values.reset(session, *self._find_limit(session, name, key)),
        )

    def limits(self, *, search: str | None = None, limit: int = 1000) -> builtins.list[LimitStatus]:
        """List the limits, and up to `limit` allowances that are in use or have values.

        `search` is a part of a limit's name or of a key.
        """
        rules, most = rules_of(self), check_integer(limit, "limit", minimum=0)
        wanted = check_name(search, "search") if search else ""
        return self._database.read(lambda session: limit_list.read(session, rules, wanted, most))

    def _find_limit(self, session: Session, name: str, key: str | None) -> tuple[Limit, str]:
        own = [self.config.rules()] if self._has_config else []
        return limits.find([rules_of(self, session), *own], name, key)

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

    @property
    def _database(self) -> Database:
        return self._producer.ready()

    @property
    def _has_config(self) -> bool:
        return "config" in vars(self)

    def _schedules(self) -> Schedules:
        from queued.client.scheduling import Schedules

        config = self.config
        return Schedules(
            self._producer, config.schedules if config.file or config.schedules else None
        )


def producer_of(queue: Queue) -> Producer:
    """Return what a queue reaches its database through. It is no attribute: `Queue` is public."""
    return queue._producer


def replace_producer(queue: Queue, producer: Producer) -> None:
    """Make a queue that has not been used yet reach its database in another way."""
    queue._producer = producer


def rules_of(queue: Queue, session: Session | None = None) -> Rules:
    """Return the rules that processors go by or, before any has run, the configuration's."""
    with nullcontext(session) if session else queue._database.session() as opened:
        shared = shared_rules.read(opened)
    return queue.config.rules() if shared == Rules() and queue._has_config else shared
