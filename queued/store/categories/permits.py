"""Records which lanes count towards the `running` of a limit.

A lane that does has a *permit*: its row names the limit. Nothing else is counted, so whatever
removes a lane, a takeover included, also gives its permit back.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping

from sqlalchemy import Integer, Text, bindparam, select, update

from queued.domain.batch import Lane
from queued.domain.limit import Limit
from queued.store.expressions import in_list, json_list
from queued.store.session import Session
from queued.store.statements import PROCESSOR
from queued.store.tables import lanes, q

_HELD = select(lanes.c.running_limit, lanes.c.run_category, lanes.c.seat).where(
    lanes.c.running_limit.is_not(None), in_list(lanes.c.running_limit, "limits")
)
_SET = (
    update(lanes)
    .where(
        in_list(lanes.c.run_category, "categories"),
        lanes.c.seat == bindparam("lane_seat", type_=Integer),
        lanes.c.holder == PROCESSOR,
    )
    .values(running_limit=bindparam("limit", type_=Text))
)
_CLAIMED = select(q.run_category, q.model).where(q.holder == PROCESSOR)


def count(session: Session, limits: Iterable[Limit], ended: Container[Lane] = ()) -> Counter[str]:
    """Count the permits of each allowance of these limits, but those of the lanes in `ended`."""
    by_name = {limit.name: limit for limit in limits}
    rows = session.rows(_HELD, limits=json_list(by_name)) if by_name else []
    return Counter(
        by_name[limit].allowance(category)
        for limit, category, seat in rows
        if (category, seat) not in ended
    )


def assign(session: Session, processor_id: int, changes: Mapping[Lane, str | None]) -> None:
    """Give each of a processor's lanes a permit of the limit named, or none."""
    alike: dict[tuple[str | None, int], list[str]] = defaultdict(list)
    for (category, seat), limit in changes.items():
        alike[limit, seat].append(category)
    for (limit, seat), names in alike.items():
        session.post(
            _SET, categories=json_list(names), lane_seat=seat, processor=processor_id, limit=limit
        )


def claimed_models(session: Session, processor_id: int) -> list[tuple[str, str]]:
    """List the category and the model of each task that a processor has claimed."""
    return session.rows(_CLAIMED, processor=processor_id)
