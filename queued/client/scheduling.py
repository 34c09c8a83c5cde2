"""Checks and carries out a client's calls about schedules."""

from collections.abc import Mapping
from typing import Any
from zoneinfo import ZoneInfo

from queued.client.producer import Producer
from queued.config.fields import check_cron, parse_zone
from queued.config.settings import ScheduleSettings
from queued.domain.new_task import new_task
from queued.domain.schedule import NewSchedule
from queued.errors import InvalidInput
from queued.parsing.cron import standard_cron
from queued.payloads.values import check_integer, check_name
from queued.reports.types import ScheduleStatus
from queued.store import schedules
from queued.store.audit import Recorder
from queued.store.queries import schedule_list
from queued.store.session import Session

_MAX_CRON_LENGTH = 1000


def new_schedule(name: object, cron: object, timezone: object, **given: Any) -> NewSchedule:
    """Check a schedule as the configuration would. `given` describes the task of each tick."""
    checked_name = check_name(name, "a schedule's name")
    if not isinstance(cron, str):
        raise InvalidInput(f'cron must be a line like "*/10 * * * *", not {cron!r:.60}')
    if len(cron) > _MAX_CRON_LENGTH:
        raise InvalidInput(f"cron is longer than the limit of {_MAX_CRON_LENGTH:,} characters")
    line = standard_cron(cron)
    check_cron(line)
    zone = timezone.key if isinstance(timezone, ZoneInfo) else timezone
    zone = parse_zone(check_name("UTC" if zone is None else zone, "timezone")).key
    task = {"payload": "{}", "run_category": "default"} | new_task(given)
    # A Django task may bring options that a schedule does not have.
    own = {key: task[key] for key in ("model", "payload", "run_category")}
    return NewSchedule(checked_name, " ".join(line.split()), zone, **own)


class Schedules:
    """Stores, removes, runs and lists schedules.

    `configured` is None for a client that has no configuration file. With `follows_processors`, it
    runs and lists the entries that processors last had in theirs, which a reload may have changed.
    """

    def __init__(
        self,
        producer: Producer,
        configured: Mapping[str, ScheduleSettings] | None,
        *,
        follows_processors: bool = False,
    ) -> None:
        self._producer = producer
        self._configured = configured or {}
        self._follows_processors = follows_processors
        self._has_file = configured is not None

    def store(
        self, schedule: NewSchedule, connection: Any, recorder: Recorder, *, keeps_zone: bool
    ) -> None:
        def write(session: Session) -> None:
            self._refuse_configured(session, schedule.name)
            schedules.store(session, schedule, keeps_zone=keeps_zone)
            recorder.note(session)

        self._producer.write_on(connection, write)

    def remove(self, name: str, connection: Any, recorder: Recorder) -> bool:
        def write(session: Session) -> bool:
            if not schedules.remove(session, name):
                self._refuse_configured(session, name)
                # A processor that is gone for good may have left it behind.
                if not schedules.retire(session, name):
                    return False
            recorder.note(session)
            return True

        return self._producer.write_on(connection, write)

    def run_now(self, name: str, recorder: Recorder) -> int:
        def write(session: Session) -> int | None:
            task_id, is_new = schedules.run_now(session, name, self._entries(session).get(name))
            if task_id and is_new:
                recorder.note(session, [task_id])
            return task_id

        if task_id := self._producer.write(write):
            return task_id
        raise InvalidInput(f'there is no schedule "{name}"; `queue schedules` lists them')

    def page(
        self, upcoming: int, search: str | None, offset: int, limit: int | None
    ) -> list[ScheduleStatus]:
        upcoming = check_integer(upcoming, "upcoming", minimum=1)
        search = None if search in (None, "") else check_name(search, "search")
        offset = check_integer(offset, "offset", minimum=0)
        limit = None if limit is None else check_integer(limit, "limit", minimum=0)
        with self._producer.ready().session() as session:
            return schedule_list.page(
                session,
                self._entries(session),
                upcoming=upcoming,
                search=search,
                offset=offset,
                limit=limit,
            )

    def _entries(self, session: Session) -> dict[str, NewSchedule]:
        in_use = schedules.entries_in_use(session) if self._follows_processors else None
        if in_use is not None:
            return in_use
        return {name: schedules.from_file(name, each) for name, each in self._configured.items()}

    def _refuse_configured(self, session: Session, name: str) -> None:
        """Refuse a name from the file. Without one, go by what the processors have recorded."""
        if name in self._configured or (not self._has_file and schedules.is_in_file(session, name)):
            raise InvalidInput(
                f'the schedule "{name}" is in the configuration file; '
                "change it there, or use another name"
            )
