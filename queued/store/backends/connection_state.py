"""Undoes what a task does to a connection that outlives it.

This module and those that it names import no SQLAlchemy, which a plain task's worker does without.
"""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from queued.store.backends.base import TransactionOptions

_STATES = {
    "mysql": "queued.store.backends.mysql.state:MySQLState",
    "postgresql": "queued.store.backends.postgres.state:PostgresState",
    "sqlite": "queued.store.backends.sqlite.state:SQLiteState",
}


class ConnectionState:
    """Remembers a driver connection as it was before any task. This base cannot reset one."""

    # The driver's attributes that a task might set.
    attributes: ClassVar[tuple[str, ...]] = ()
    # True if a reset also drops what an application has set up on connecting.
    drops_set_up: ClassVar[bool] = False

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.is_lent = False
        self._attributes = {
            name: getattr(connection, name) for name in self.attributes if hasattr(connection, name)
        }

    def prepare_to_restore(self) -> None:
        """Read what `restore` will need. Call it before the task has the connection."""

    def lend(self) -> None:
        """Take the statements that follow as a task's."""
        self.is_lent = True

    def take_back(self) -> None:
        """Take the statements that follow as ours."""
        self.is_lent = False
        for name, value in self._attributes.items():
            if getattr(self.connection, name) != value:
                setattr(self.connection, name, value)

    def restore(self, options: TransactionOptions | None, schema: str | None) -> None:
        """Make a task's open transaction fit for our statements, and keep its writes.

        Without `options`, the transaction is its caller's, whose own state must stay.
        """

    def abandon(self) -> None:
        """Undo what a rollback would not, in a task's transaction that is about to roll back."""

    def reset(self) -> bool:
        """Undo all that a task has left, once it has ended. If False, close the connection."""
        return False


def state_of(dialect: str, connection: Any) -> ConnectionState:
    """Remember the present state of a driver connection to a database of this kind."""
    kind = resolve_name(_STATES[dialect]) if dialect in _STATES else ConnectionState
    state: ConnectionState = kind(connection)
    return state
