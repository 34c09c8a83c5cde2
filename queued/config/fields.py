"""Defines the types of the settings' values, and the base class of the sections."""

import time
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    model_validator,
)

from queued.domain.rate import parse_rate
from queued.errors import InvalidInput, suggest
from queued.parsing.cron import standard_cron, ticks
from queued.parsing.times import parse_duration
from queued.parsing.windows import parse_window
from queued.payloads.values import MAX_INTEGER, check_name, dump_object


def parse_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        remedy = suggest(name.title(), available_timezones()) or '; write one like "Europe/Paris"'
        raise InvalidInput(f'"{name}" is not a time zone{remedy}') from None


def check_cron(line: str) -> None:
    if next(ticks(line, "UTC", time.time()), None) is None:
        raise InvalidInput(f'"{line}" never fires; write a cron line like "*/10 * * * *"')


def _check_target(target: str) -> None:
    module, _, name = target.partition(":")
    if not module or not name:
        raise InvalidInput(f'"{target}" is not of the form "shop.labels:PrintLabel"')


def _checked_by(check: Any) -> AfterValidator:
    def validate(value: Any) -> Any:
        check(value)
        return value

    return AfterValidator(validate)


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise InvalidInput("it should be a number")
    return value


def _check_memory(size: int) -> None:
    if size < 1_000_000:
        raise InvalidInput(f'{size:d} bytes is less than any worker needs; add a unit: "512MB"')


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


ONE_OR_MORE = BeforeValidator(_as_list)
ANY_CASE = BeforeValidator(_lower)

Integer = Annotated[int, Field(le=MAX_INTEGER), BeforeValidator(_refuse_boolean)]
Memory = Annotated[ByteSize, _checked_by(_check_memory)]
Seconds = Annotated[float, BeforeValidator(parse_duration)]
PositiveSeconds = Annotated[Seconds, Field(gt=0)]
Count = Annotated[Integer, Field(ge=1)]
Name = Annotated[str, _checked_by(lambda name: check_name(name, "the name"))]
Zone = Annotated[str, _checked_by(parse_zone)]
WindowText = Annotated[str, _checked_by(parse_window)]
RateText = Annotated[str, BeforeValidator(lambda rate: f"{rate}"), _checked_by(parse_rate)]
CronLine = Annotated[str, AfterValidator(standard_cron), _checked_by(check_cron)]
Target = Annotated[str, _checked_by(_check_target)]
Payload = Annotated[dict[str, Any], _checked_by(lambda payload: dump_object(payload, "payload"))]


class UnknownKey(ValueError):
    """Reports a key that its section does not have, with what is needed to suggest another."""

    def __init__(self, key: str, value: object, known: list[str]) -> None:
        self.key = key
        self.value = value
        self.known = known


class Section(BaseModel):
    """Validates one section of the configuration, and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, defer_build=True, hide_input_in_errors=True)

    @classmethod
    def key_names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        known = cls.key_names()
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                raise UnknownKey(key, given[key], known)
        return given
