"""Checks what a client wants to set for a limit."""

from queued.domain.limit import Limit, LimitValues
from queued.domain.rate import parse_rate
from queued.domain.rules import Rules
from queued.errors import InvalidInput, suggest
from queued.payloads.values import check_integer, check_name


def checked_values(rate: object, running: object) -> LimitValues:
    if rate is None and running is None:
        raise InvalidInput('say what to set: a rate such as "50/s", running, or both')
    if rate is not None:
        if not isinstance(rate, str):
            raise InvalidInput(f'{rate!r} is not a rate; write one like "5/s", "100/h" or "20/10m"')
        parse_rate(rate := check_name(rate.strip(), "rate"))
    return LimitValues(rate, None if running is None else check_integer(running, "running", 1))


def find(known: list[Rules], name: object, key: object) -> tuple[Limit, str]:
    """Return the limit that any of the rules declares, and the name of what `key` selects."""
    name = check_name(name, "the name of a limit")
    limit = next(filter(None, (rules.limit(name) for rules in known)), None)
    if limit is None:
        remedy = suggest(name, {each for rules in known for each in rules.limits}) or (
            f"; add [limits.{name}] to the configuration, and start or reload a processor"
        )
        raise InvalidInput(f'there is no limit "{name}"{remedy}')
    if key is None:
        return limit, name
    key = check_name(key, "the key of an allowance")
    if limit.per is None:
        raise InvalidInput(
            f'the limit "{name}" has one allowance for all; leave "{key}" out, or give the limit '
            'per = "category" in the configuration'
        )
    if limit.per == "category" and key.endswith("*"):
        raise InvalidInput(
            f'the limit "{name}" has an allowance for each category; name one, or leave "{key}" out'
        )
    return limit, limit.allowance(key)


def described(name: str, key: str | None, values: LimitValues | None = None) -> str:
    """Name a limit or an allowance, with any values that it is given."""
    running = values and values.running and f"{values.running:,} at once"
    given = " and ".join(filter(None, [values.rate, running or None])) if values else ""
    return f'the limit "{name}"' + (f' for "{key}"' if key else "") + (given and f" to {given}")
