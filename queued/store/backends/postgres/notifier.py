"""Wakes processors with PostgreSQL's LISTEN and NOTIFY."""

from __future__ import annotations

from collections.abc import Callable
from threading import Event, Timer
from typing import TYPE_CHECKING, Any

import psycopg
from sqlalchemy import URL, text

from queued.store.backends.notifier import ListenUnsupported, Notifier
from queued.store.session import Session

if TYPE_CHECKING:
    from queued.store.backends.postgres.backend import Postgres

_CHECK_INTERVAL = 10.0
_NOTIFY = text("SELECT pg_notify(:channel, :sender)")


class PostgresNotifier(Notifier):
    """Notifies and listens on one channel per schema."""

    can_listen = True

    def __init__(self, backend: Postgres) -> None:
        self._backend = backend
        self.channel = f"queued_{backend.schema}" if backend.schema else "queued"

    def notify(self, session: Session, sender: str = "") -> None:
        session.run(_NOTIFY, channel=self.channel, sender=sender)

    def listen(self, wake: Callable[[str], None], stop: Event, direct_url: URL | None) -> None:
        with self._backend.connect(direct_url) as connection:
            self._backend.prepare(connection)
            if connection.prepare_threshold is None:
                raise ListenUnsupported("a pooler passes on no notifications; set listen_url")
            connection.execute(f'LISTEN "{self.channel}"')
            while not stop.is_set():
                # Whatever was sent before now, or on a connection that has gone silent, is lost.
                wake("")
                for notification in connection.notifies(timeout=_CHECK_INTERVAL):
                    wake(notification.payload)
                self._check_connection(connection)

    def _check_connection(self, connection: psycopg.Connection[Any]) -> None:
        """Raise the driver's error unless the server answers soon."""
        timer = Timer(_CHECK_INTERVAL / 2, self._backend.abort, [connection])
        timer.daemon = True
        timer.start()
        try:
            connection.execute("SELECT 1")
        finally:
            timer.cancel()
