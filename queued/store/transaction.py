"""Bundles what the functions that change tasks need to know about their transaction."""

from dataclasses import dataclass, field
from typing import NamedTuple

from queued.domain.execution import Outcome
from queued.domain.rules import Rules
from queued.store.backends.base import Backend
from queued.store.session import Session


class Fallback(NamedTuple):
    """Says what a transaction leaves out or does otherwise, after the database has refused it."""

    skips_failure_tasks: bool = False
    skips_events: bool = False
    skips_history: bool = False
    # An ancestor that fails where it would have moved on, and the outcome that it gets.
    failing_parent: tuple[int, Outcome] | None = None


@dataclass
class Transaction:
    """Describes an open write transaction. Whoever made it commits it or rolls it back."""

    session: Session
    backend: Backend
    rules: Rules
    # The database's clock when it began. All that it stores is dated so.
    now: float
    fallback: Fallback = Fallback()  # noqa: RUF009
    _writes_before: int = field(init=False)

    def __post_init__(self) -> None:
        self._writes_before = self.session.writes

    @property
    def has_written(self) -> bool:
        """Tell whether any row has been changed since this object was made."""
        return self.session.writes > self._writes_before
