"""Parses `--at` and `--deadline`. A time that could mean two instants is refused."""

from datetime import UTC, datetime, timedelta, timezone

from queued.cli.output import remark
from queued.errors import InvalidInput
from queued.formatting import utc

# No real zone is at this offset, so it marks a time that was given without one.
_UNSTATED = timezone(timedelta(seconds=1))
_DURATION_OPTIONS = {"--at": "--delay", "--deadline": "--timeout, which limits each trial"}


def read_instant(option: str, text: str | None, zone: str | None) -> datetime | None:
    from queued.parsing.times import parse_instant

    if text is None:
        return None
    try:
        instant = parse_instant(text, _UNSTATED)
        if instant.tzinfo is _UNSTATED:
            instant = _in_zone(instant.replace(tzinfo=None), zone)
            remark(f"{option} is {utc(instant)}.")
    except InvalidInput as error:
        instead = (
            f". For a length of time, use {_DURATION_OPTIONS[option]}" if _is_duration(text) else ""
        )
        raise InvalidInput(f"{option}: {error}{instead}") from None
    if instant < datetime.now(UTC):
        remark(f"{option} is in the past.")
    return instant


def _is_duration(text: str) -> bool:
    from queued.parsing.times import parse_duration

    try:
        parse_duration(text)
    except InvalidInput:
        return False
    return ":" not in text


def _in_zone(clock: datetime, zone_name: str | None) -> datetime:
    from queued.config.fields import parse_zone

    if zone_name is None:
        if (local := clock.astimezone()).utcoffset():
            raise InvalidInput(
                f'"{clock}" could be UTC or this machine\'s time; give --timezone (UTC, '
                f'Europe/Paris), or an offset as in "{local}"'
            )
        return clock.replace(tzinfo=UTC)
    first, second = (clock.replace(tzinfo=parse_zone(zone_name), fold=fold) for fold in (0, 1))
    if first.utcoffset() != second.utcoffset():
        raise InvalidInput(
            f'the clocks in {zone_name} skip or repeat "{clock}"; give an offset, as in "{first}"'
        )
    return first
