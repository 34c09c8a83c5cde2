"""Defines how a database wakes the processors when there may be new work."""

from collections.abc import Callable
from threading import Event

from sqlalchemy import URL

from queued.errors import DatabaseError
from queued.store.session import Session


class ListenUnsupported(DatabaseError):
    """Says that no wake-up can arrive on this connection, as is the case behind a pooler."""


class Notifier:
    """Sends and receives wake-ups. This base class does neither, which leaves processors to poll.

    A wake-up is only a hint: one that is lost delays a task until the next poll.
    """

    # Whether a processor should start a thread that calls `listen`.
    can_listen = False
    # Set where a wake-up is a statement, which `Backend.insert_row` can send with its INSERT.
    channel: str | None = None

    def listen(self, wake: Callable[[str], None], stop: Event, direct_url: URL | None) -> None:
        """Call `wake` with the sender's name whenever there may be new work, until `stop`."""
        raise ListenUnsupported("this database sends no notifications")

    def notify(self, session: Session, sender: str = "") -> None:
        """Wake the processors when the session's transaction commits."""

    def committed(self) -> None:
        """Wake the processors after a client's commit, where `notify` cannot arrange that."""
