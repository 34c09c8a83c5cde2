"""Bundles what the functions that change tasks need to know about their transaction."""

from dataclasses import dataclass, field

from queued.model.rules import Rules
from queued.store.backends.base import Backend
from queued.store.session import Session


@dataclass
class Transaction:
    """Describes an open write transaction. Whoever made it commits it or rolls it back."""

    session: Session
    backend: Backend
    rules: Rules
    # The database's clock when it began. All that it stores is dated so.
    now: float
    _writes_before: int = field(init=False)

    def __post_init__(self) -> None:
        self._writes_before = self.session.writes

    @property
    def has_written(self) -> bool:
        """Tell whether any row has been changed since this object was made."""
        return self.session.writes > self._writes_before
