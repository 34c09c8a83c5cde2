"""The kinds of value that settings take."""

import time
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, BeforeValidator, Field

from queued.model.cron import ticks
from queued.model.errors import InvalidInput, suggest
from queued.model.rate import parse_rate
from queued.model.times import parse_duration
from queued.model.values import MAX_INTEGER, check_name, dump_object
from queued.model.windows import parse_window


def parse_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        remedy = suggest(name.title(), available_timezones()) or '; write one like "Europe/Paris"'
        raise InvalidInput(f'"{name}" is not a time zone{remedy}') from None


def _check_cron(line: str) -> None:
    if next(ticks(line, "UTC", time.time()), None) is None:
        raise InvalidInput(f'"{line}" never fires; write a cron line like "*/10 * * * *"')


def _check_target(target: str) -> None:
    module, _, name = target.partition(":")
    if not module or not name:
        raise InvalidInput(f'"{target}" is not of the form "shop.labels:PrintLabel"')


def _passing(check: Any) -> AfterValidator:
    def validate(value: Any) -> Any:
        check(value)
        return value

    return AfterValidator(validate)


Seconds = Annotated[float, BeforeValidator(parse_duration)]
PositiveSeconds = Annotated[Seconds, Field(gt=0)]
Count = Annotated[int, Field(ge=1, le=MAX_INTEGER)]
Name = Annotated[str, _passing(lambda name: check_name(name, "the name"))]
Zone = Annotated[str, _passing(parse_zone)]
WindowText = Annotated[str, _passing(parse_window)]
RateText = Annotated[str, _passing(parse_rate)]
CronLine = Annotated[str, _passing(_check_cron)]
Target = Annotated[str, _passing(_check_target)]
Payload = Annotated[dict[str, Any], _passing(lambda payload: dump_object(payload, "payload"))]
