"""A result: our reading, what it is compared with, and the bound that it should keep."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Reading:
    label: str
    value: float | None  # None: a peer that was not run
    runs: int = 1  # of which it is the median
    peer: str | None = None  # the name of the peer that it is from
    earlier: bool = False  # a peer's figure, kept from an earlier run


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    ours: Reading
    reference: Reading | None = None
    at_least: float | None = None  # of the ratio or, without a reference, of our value
    at_most: float | None = None
    chart: str | None = None  # the title of the chart's panel that shows it
    control: bool = False  # the reference repeats another figure, so the manual omits its value

    @property
    def ratio(self) -> float | None:
        if self.ours.value is None or not (self.reference and self.reference.value):
            return None
        return self.ours.value / self.reference.value

    @property
    def met(self) -> bool | None:
        judged = self.ratio if self.reference else self.ours.value
        if judged is not None and self.at_least is not None:
            return judged >= self.at_least
        if judged is not None and self.at_most is not None:
            return judged <= self.at_most
        return None

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        sides = {side: Reading(**saved[side]) for side in ("ours", "reference") if saved[side]}
        return cls(**saved | sides)
