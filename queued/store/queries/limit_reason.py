"""Explains why a limit keeps a task from starting."""

from collections.abc import Mapping
from typing import NamedTuple

from queued.domain.limit import IDLE, Limit, Usage
from queued.domain.rules import Rules
from queued.store.categories import permits, rate_limits
from queued.store.session import Session


class LimitWait(NamedTuple):
    """Says what a task waits for. If `until` is set, the words lead up to that time."""

    reason: str
    words: str
    until: float | None = None


def limit_waits(
    session: Session, rules: Rules, models: Mapping[str, str], now: float
) -> dict[str, LimitWait]:
    """Given the model of each category's next task, say which of them their limit holds up."""
    limits = {
        category: limit
        for category, model in models.items()
        if (limit := rules.limit(rules.policy_in(model, category).limit))
    }
    allowances = {category: limit.allowance(category) for category, limit in limits.items()}
    usages = rate_limits.read(session, set(allowances.values()))
    taken = permits.count(session, {limit for limit in limits.values() if limit.running})
    return {
        category: wait
        for category, name in allowances.items()
        if (
            wait := _wait(
                rules, limits[category], category, usages.get(name, IDLE), taken[name], now
            )
        )
    }


def _wait(
    rules: Rules, limit: Limit, category: str, usage: Usage, running: int, now: float
) -> LimitWait | None:
    whose = _whose(limit, category)
    opens_at = limit.next_start(usage, now)
    if usage.closed_until > now:
        words = f'the limit "{limit.name}"{whose} was closed by a snooze, and opens at'
        return LimitWait("rate_limit", words, opens_at)
    if opens_at > now:
        rate = rules.limits[limit.name]["rate"]
        what = f'the rate limit "{limit.name}" ({rate}){whose}'
        return LimitWait("rate_limit", f"{what} allows the next start at", opens_at)
    if limit.running and running >= limit.running:
        what = f'the limit "{limit.name}" ({limit.running:,} at once){whose}'
        return LimitWait("running_limit", f"{what} is full, and opens when a running task ends")
    return None


def _whose(limit: Limit, category: str) -> str:
    if limit.per is None:
        return ""
    owner = limit.owner(category)
    is_prefix = limit.per == "family" and owner.endswith(":")
    return f' for the {limit.per} "{owner}{"*" if is_prefix else ""}"'
