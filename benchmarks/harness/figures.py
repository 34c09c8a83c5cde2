"""A result: our reading, what it is compared with, and the ratio that it should reach."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Reading:
    label: str
    value: float | None  # None: a peer that was not run
    earlier: bool = False  # a peer's figure, kept from an earlier run


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    ours: Reading
    reference: Reading
    at_least: float | None = None
    at_most: float | None = None
    chart: str | None = None  # the title of the chart's panel that shows it

    @property
    def ratio(self) -> float | None:
        if self.ours.value is None or not self.reference.value:
            return None
        return self.ours.value / self.reference.value

    @property
    def met(self) -> bool | None:
        if self.ratio is not None and self.at_least is not None:
            return self.ratio >= self.at_least
        if self.ratio is not None and self.at_most is not None:
            return self.ratio <= self.at_most
        return None

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(**saved | {side: Reading(**saved[side]) for side in ("ours", "reference")})
