"""Counts what one cycle starts under each allowance, up to what the allowance has room for."""

from dataclasses import dataclass, field
from math import inf

from queued.domain.batch import Lane
from queued.domain.limit import IDLE, Limit, Usage


@dataclass(slots=True)
class Allowance:
    """Holds the room that one allowance has in this cycle."""

    name: str
    limit: Limit
    # True if it belongs to a category with one lane. To own that lane is then as good as a lock.
    is_exclusive: bool
    # None if it has not been read, because it is known to allow nothing.
    usage: Usage | None = IDLE
    is_closed: bool = False
    starts_left: float = inf
    permits_left: float = inf
    started: int = 0

    @property
    def needs_permits(self) -> bool:
        return self.limit.running is not None and not self.is_exclusive


@dataclass
class Allowances:
    """Answers `BatchBuilder`, and remembers the answers."""

    by_name: dict[str, Allowance] = field(default_factory=dict)
    # The same, by limit and category.
    by_use: dict[tuple[str, str], Allowance] = field(default_factory=dict)
    # The allowances that this cycle closes.
    closing: set[str] = field(default_factory=set)
    # The categories that got a start, and the allowance that refused one to each of the others.
    served: set[str] = field(default_factory=set)
    refused: dict[str, str] = field(default_factory=dict)
    # The lanes that got a permit, and of which limit.
    permits: dict[Lane, str] = field(default_factory=dict)

    def take(self, limit: str, lane: Lane, is_trial: bool) -> bool:
        """Count one more task in a lane, or return False if the limit allows no more.

        Only a trial counts towards the rate. The tasks of one lane run in turn, on one permit.
        """
        category = lane[0]
        allowance = self.by_use.get((limit, category))
        if allowance is None:
            return True
        needs_permit = allowance.permits_left < inf and lane not in self.permits
        if (
            allowance.is_closed
            or (is_trial and allowance.started >= allowance.starts_left)
            or (needs_permit and allowance.permits_left < 1)
        ):
            self.refused[category] = allowance.name
            return False
        allowance.started += is_trial
        if needs_permit:
            allowance.permits_left -= 1
            self.permits[lane] = limit
        self.served.add(category)
        return True
