"""Wakes processors with PostgreSQL's LISTEN and NOTIFY."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from threading import Event, Timer
from typing import TYPE_CHECKING, Any

import psycopg
from sqlalchemy import URL

from queued.store.backends.notifier import ListenUnsupported, Notifier
from queued.store.backends.postgres import sql
from queued.store.session import Session

if TYPE_CHECKING:
    from queued.store.backends.postgres.backend import Postgres

_CHECK_INTERVAL = 10.0
_PROBE_SECONDS = 2.0


class PostgresNotifier(Notifier):
    """Notifies and listens on one channel per schema."""

    can_listen = True

    def __init__(self, backend: Postgres) -> None:
        self._backend = backend
        self._pooler_keeps_sessions: bool | None = None
        self.channel = f"queued_{backend.schema}" if backend.schema else "queued"

    def notify(self, session: Session, sender: str = "") -> None:
        session.run(sql.notify(session.is_callers), channel=self.channel, sender=sender)

    def listen(self, wake: Callable[[str], None], stop: Event, direct_url: URL | None) -> None:
        with self._backend.connect(direct_url) as connection:
            self._backend.prepare(connection)
            if connection.prepare_threshold is None and not self._pooler_keeps_sessions:
                if self._pooler_keeps_sessions is None:
                    self._pooler_keeps_sessions = self._can_hear(connection, direct_url)
                if not self._pooler_keeps_sessions:
                    raise ListenUnsupported(
                        "a pooler in transaction mode passes on no notifications; set listen_url"
                    )
            connection.execute(f'LISTEN "{self.channel}"')
            while not stop.is_set():
                # Whatever was sent before now, or on a connection that has gone silent, is lost.
                wake("")
                for notification in connection.notifies(timeout=_CHECK_INTERVAL):
                    wake(notification.payload)
                self._check_connection(connection)

    def _can_hear(self, connection: psycopg.Connection[Any], direct_url: URL | None) -> bool:
        """Tell whether a notification from another connection arrives while this one is idle.

        In transaction mode the LISTEN stays behind on a connection that others share. So it is
        tried only once, on a channel that nobody else notifies.
        """
        channel = f"queued_probe_{secrets.token_hex(8)}"
        connection.execute(f"LISTEN {channel}")
        with self._backend.connect(direct_url) as other:
            other.execute(f"NOTIFY {channel}")
        heard = list(connection.notifies(timeout=_PROBE_SECONDS, stop_after=1))
        connection.execute(f"UNLISTEN {channel}")
        return bool(heard)

    def _check_connection(self, connection: psycopg.Connection[Any]) -> None:
        """Raise the driver's error unless the server answers soon."""
        timer = Timer(_CHECK_INTERVAL / 2, self._backend.abort, [connection])
        timer.daemon = True
        timer.start()
        try:
            connection.execute("SELECT 1")
        finally:
            timer.cancel()
