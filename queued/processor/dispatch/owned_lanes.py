"""The lanes that a processor holds. A turn changes a copy, which counts once it has committed."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from queued.model.batch import Lane, LaneResult, TaskUpdate


@dataclass
class OwnedLanes:
    busy: set[Lane] = field(default_factory=set)
    # Kept for a tree, whose children stay on their parent's processor.
    pinned: set[Lane] = field(default_factory=set)
    # Only within a turn: those that are neither, and whether a tree was running in each.
    idle: dict[Lane, bool] = field(default_factory=dict)
    deferred_reports: list[LaneResult] = field(default_factory=list)
    deferred_notes: list[TaskUpdate] = field(default_factory=list)

    def copy(self) -> "OwnedLanes":
        return OwnedLanes(set(self.busy), set(self.pinned))

    def free(self, reports: Iterable[LaneResult]) -> None:
        for part, _, outcomes, _, frees_lane in reports:
            if frees_lane:
                self.busy.remove(part.lane)
                in_tree = part.rows[0].place is not None or (outcomes and outcomes[-1].effects)
                self.idle[part.lane] = bool(in_tree)

    def is_free(self, lane: Lane) -> bool:
        """Whether it is ours, with nothing running in it."""
        return lane in self.idle or lane in self.pinned

    def occupy(self, lane: Lane) -> None:
        self.idle.pop(lane, None)
        self.pinned.discard(lane)
        self.busy.add(lane)
