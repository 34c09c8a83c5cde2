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

    `configured` is None for a client that has no configuration file.
    """

    def __init__(
        self, producer: Producer, configured: Mapping[str, ScheduleSettings] | None
    ) -> None:
        self._producer = producer
        self._configured = configured or {}
        self._has_file = configured is not None

    def store(self, schedule: NewSchedule, connection: Any, *, keeps_zone: bool) -> None:
        def write(session: Session) -> None:
            self._refuse_configured(session, schedule.name)
            schedules.store(session, schedule, keeps_zone=keeps_zone)

        self._producer.write_on(connection, write)

    def remove(self, name: str, connection: Any) -> bool:
        name = check_name(name, "a schedule's name")

        def write(session: Session) -> bool:
            was_stored = schedules.remove(session, name)
            if not was_stored:
                self._refuse_configured(session, name)
            return was_stored

        return self._producer.write_on(connection, write)

    def run_now(self, name: str) -> int:
        name = check_name(name, "a schedule's name")
        settings = self._configured.get(name)
        entry = schedules.from_file(name, settings) if settings else None
        if task_id := self._producer.write(lambda session: schedules.run_now(session, name, entry)):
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
                self._configured,
                upcoming=upcoming,
                search=search,
                offset=offset,
                limit=limit,
            )

    def _refuse_configured(self, session: Session, name: str) -> None:
        """Refuse a name from the file. Without one, go by what the processors have recorded."""
        if name in self._configured or (not self._has_file and schedules.is_in_file(session, name)):
            raise InvalidInput(
                f'the schedule "{name}" is in the configuration file; '
                "change it there, or use another name"
            )
