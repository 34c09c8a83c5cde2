"""Lists the limits and their allowances, with their values, use, closures and waiting tasks."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from sqlalchemy import Integer, Text, bindparam, func, literal_column, select

from queued.domain.limit import IDLE, SEPARATOR, Limit, LimitValues, limit_name
from queued.domain.rules import Rules
from queued.domain.waiting import CLOSED_LIMIT, RATE_LIMIT, RUNNING_LIMIT
from queued.parsing.times import from_epoch
from queued.reports.types import LimitStatus
from queued.store.categories import allowances, limit_values
from queued.store.expressions import in_list, json_list, position, sql_literal
from queued.store.session import Session
from queued.store.tables import READY, blocks, flag, limits, q, queue
from queued.store.tables import limit_values as values_table

_MOST_COUNTED = 10_000

_MOST, _SEARCH = bindparam("most", type_=Integer), bindparam("search", type_=Text)
_v, _l = values_table.c, limits.c
_IS_SET = _v.rate.is_not(None) | _v.running.is_not(None)
_SET = select(_v.name).where(_IS_SET, position(_v.name, _SEARCH) > 0).order_by(_v.name).limit(_MOST)
_IN_USE = select(_l.name).where(position(_l.name, _SEARCH) > 0).limit(_MOST)
_CLOSED = _IN_USE.where(_l.closed_until > bindparam("now"))
_BLOCKED = (
    select(blocks.c.run_category, blocks.c.allowance, q.model)
    .join_from(blocks, queue, q.id == blocks.c.task_id)
    .where(blocks.c.reason.in_(list(map(sql_literal, (RATE_LIMIT, RUNNING_LIMIT, CLOSED_LIMIT)))))
    .limit(_MOST_COUNTED)
)
_IN_CATEGORIES = select(q.run_category).where(in_list(q.run_category, "categories"))
_DUE = [_IN_CATEGORIES.where(each).limit(_MOST_COUNTED) for each in (READY, flag(q.parked))]
_RUNNING = (
    select(q.run_category, q.model, q.holder, q.claim, func.count())
    .where(q.holder > literal_column("0"))
    .group_by(q.run_category, q.model, q.holder, q.claim)
)


def read(session: Session, rules: Rules, search: str, most: int) -> list[LimitStatus]:
    """List the limits with up to `most` allowances in all, the closed and blocking ones first."""
    whole = limit_values.read(session, rules.limits)
    known, now = rules.limits_with(whole), session.now()
    waiting, running = _waiting(session, rules, known), _running(session, rules, known)
    given = {"search": search, "most": most + len(known), "now": now}
    candidates = [
        *session.values(_CLOSED, **given),
        *(name for name in waiting if search in name),
        *session.values(_SET, **given),
        *(name for name in running if search in name),
        *session.values(_IN_USE, **given),
    ]
    own = [n for n in dict.fromkeys(candidates) if n not in known and limit_name(n) in known][:most]
    names = sorted({*own, *map(limit_name, own), *(name for name in known if search in name)})
    values, usages = whole | limit_values.read(session, own), allowances.read(session, names)

    def describe(name: str) -> LimitStatus:
        set_here, usage = values.get(name, LimitValues()), usages.get(name, IDLE)
        limit, owner = known[limit_name(name)].with_values(set_here), name.partition(SEPARATOR)[2]
        rate = limit.rate if owner or not limit.per else None
        return LimitStatus(
            name=limit.name,
            key=f"{owner}*" if limit.per == "family" and owner.endswith(":") else owner or None,
            per=limit.per,
            rate=limit.rate_text or None,
            running=limit.running,
            is_set=bool(set_here.rate or set_here.running),
            recent_starts=sum(n for _, n in rate.recent(usage.starts, now)) if rate else None,
            running_now=running[name],
            closed_until=from_epoch(usage.closed_until) if usage.closed_until > now else None,
            waiting=min(waiting[name], _MOST_COUNTED),
        )

    return list(map(describe, names))


def _waiting(session: Session, rules: Rules, known: Mapping[str, Limit]) -> Counter[str]:
    """Count the due tasks of the categories that each limit and allowance has blocked."""
    blockers: dict[str, Collection[str]] = defaultdict(tuple)
    for category, line, model in session.rows(_BLOCKED):
        used = (known[name] for name in rules.policy_in(model, category).limit if name in known)
        own = [each.allowance(category) for each in used if each.per == "category"]
        blockers[category] = {
            each for name in ([line] if line else own) for each in _with_limit(name)
        }
    categories = json_list(blockers)
    due = (name for query in _DUE for name in session.values(query, categories=categories))
    return Counter(each for category in due for each in blockers[category])


def _running(session: Session, rules: Rules, known: Mapping[str, Limit]) -> Counter[str]:
    """Count the running tasks of each limit and allowance. Those of one lane take turns."""
    counts: Counter[str] = Counter()
    for category, model, _, _, claimed in session.rows(_RUNNING):
        at_once = min(claimed, rules.category(category).concurrency)
        for limit in filter(None, map(known.get, rules.policy_in(model, category).limit)):
            counts.update(dict.fromkeys(_with_limit(limit.allowance(category)), at_once))
    return counts


def _with_limit(allowance: str) -> set[str]:
    return {allowance, limit_name(allowance)}
