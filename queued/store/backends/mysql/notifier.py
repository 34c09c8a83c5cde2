"""Wakes processors by watching the ends of two tables, since these servers cannot notify."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from threading import Event
from time import monotonic
from typing import TYPE_CHECKING

from sqlalchemy import URL

from queued.store.backends.mysql.session import MySQLSession
from queued.store.backends.notifier import Notifier
from queued.store.expressions import json_list
from queued.store.session import Session

if TYPE_CHECKING:
    from queued.store.backends.mysql.backend import MySQL

_PROBE_INTERVAL = 0.04
# The listener must hear from us this often. A server that is silent for half of it is given up.
_CHECK_INTERVAL = 10
# Ids become visible out of order. A commit that this many later ones overtook waits for the poll.
_WATCHED_TASKS, _WATCHED_WAKEUPS = 200, 20

_WAKEUPS = f"FROM %(table:queue_wakeups)s ORDER BY id DESC LIMIT {_WATCHED_WAKEUPS}"
_PROBE = (
    "SELECT (SELECT sum(id) FROM"
    f" (SELECT id FROM %(table:queue)s ORDER BY id DESC LIMIT {_WATCHED_TASKS}) AS tasks),"
    f" (SELECT sum(id) FROM (SELECT id {_WAKEUPS}) AS wakeups)"
)
_NEWEST = f"SELECT id, sender {_WAKEUPS}"
_NOTIFY = "INSERT INTO %(table:queue_wakeups)s (sender) VALUES (%(sender)s)"
_OLD = (
    "SELECT id FROM %(table:queue_wakeups)s WHERE id < %(oldest)s"
    " ORDER BY id LIMIT 10000 FOR UPDATE SKIP LOCKED"
)
_DELETE = (
    "DELETE %(table:queue_wakeups)s FROM %(table:queue_wakeups)s FORCE INDEX (PRIMARY)"
    " WHERE id IN %(list:ids)s"
)
_DELETE_EVERY = 500


class MySQLNotifier(Notifier):
    """Notices a new task by its row, and any other change by a row in `queue_wakeups`."""

    can_listen = True

    def __init__(self, backend: MySQL) -> None:
        self._backend = backend

    def notify(self, session: Session, sender: str = "") -> None:
        assert isinstance(session, MySQLSession)
        session.execute(_NOTIFY, sender=sender)

    def listen(self, wake: Callable[[str], None], stop: Event, direct_url: URL | None) -> None:
        backend = self._backend
        with closing(backend.connect(direct_url, read_timeout=_CHECK_INTERVAL // 2)) as connection:
            backend.prepare(connection)
            session = backend.session(backend.compiler, connection)
            wakeups = _Wakeups(session)
            last_tasks = last_wakeups = None
            check_at = 0.0
            while not stop.is_set():
                tasks, newest_wakeups = session.execute(_PROBE).fetchone()
                senders = wakeups.new_senders() if newest_wakeups != last_wakeups else set()
                if tasks != last_tasks or monotonic() > check_at:
                    senders.add("")
                    check_at = monotonic() + _CHECK_INTERVAL
                last_tasks, last_wakeups = tasks, newest_wakeups
                for sender in senders:
                    wake(sender)
                stop.wait(_PROBE_INTERVAL)


class _Wakeups:
    """Reads the rows of `queue_wakeups` that are new to one listener, and deletes old ones."""

    def __init__(self, session: MySQLSession) -> None:
        self._session = session
        self._seen: dict[int, str] = {}
        self._deleted_below = 0

    def new_senders(self) -> set[str]:
        newest = dict(self._session.execute(_NEWEST).fetchall())
        new = newest.keys() - self._seen.keys()
        self._seen = newest
        if (oldest := min(newest, default=0)) > self._deleted_below + _DELETE_EVERY:
            self._delete_below(oldest)
        # If all are new, those of other senders may have been missed.
        return {newest[id_] for id_ in new} | ({""} if len(new) == _WATCHED_WAKEUPS else set())

    def _delete_below(self, oldest: int) -> None:
        ids = [id_ for (id_,) in self._session.execute(_OLD, oldest=oldest).fetchall()]
        self._session.execute(_DELETE, ids=json_list(ids))
        self._deleted_below = max(ids, default=oldest)
