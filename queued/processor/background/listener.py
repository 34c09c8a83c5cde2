"""Listens for the database's word that there may be new work."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from queued.errors import DatabaseError
from queued.processor.background.threads import BackgroundThreads
from queued.processor.dispatch.rebalancer import OFFER_SUFFIX
from queued.processor.lease.heartbeat import Heartbeat
from queued.store.backends.notifier import ListenUnsupported
from queued.store.backends.registry import parse_url
from queued.store.database import Database

_RETRY_SECONDS = 1.0
_SLOW_RETRY_SECONDS = 10.0
# This is longer than a working listener stays silent.
_SILENCE_SECONDS = 20.0


class Listener:
    """Calls `wake` for each notification but our own. Polling finds whatever it misses."""

    def __init__(
        self, database: Database, heartbeat: Heartbeat, wake: Callable[[], None], log: Any
    ) -> None:
        # How often peers have announced that they give categories away.
        self.offers_heard = 0
        self._database = database
        self._heartbeat = heartbeat
        self._wake = wake
        self._log = log
        self._last_heard = monotonic()
        self._has_warned = False

    def run(self, threads: BackgroundThreads, listen_url: str | None) -> None:
        url = parse_url(listen_url, "listen_url") if listen_url else None
        while not threads.stopped.is_set():
            try:
                with self._database.errors():
                    self._database.notifier.listen(self._on_notification, threads.stopped, url)
            except DatabaseError as error:
                # Silence during an outage does not count: the outage is reported as such.
                silence = monotonic() - max(self._last_heard, threads.health.last_failure)
                is_lasting = isinstance(error, ListenUnsupported) or silence > _SILENCE_SECONDS
                if is_lasting and not self._has_warned:
                    self._has_warned = True
                    self._log.warning("no wake-ups, so polling only", reason=str(error))
                threads.stopped.wait(_SLOW_RETRY_SECONDS if is_lasting else _RETRY_SECONDS)

    def _on_notification(self, sender: str) -> None:
        self._last_heard = monotonic()
        self._has_warned = False
        lease = self._heartbeat.lease
        if lease is None or sender.removesuffix(OFFER_SUFFIX) != lease.token:
            if sender.endswith(OFFER_SUFFIX):
                self.offers_heard += 1
            self._wake()
