"""Drives the daemon's heartbeat, and hands each lease to the main thread."""

from collections.abc import Callable
from threading import Event
from typing import Any

from queued.errors import Conflict, DatabaseError, OlderProcessorRunning
from queued.processor.deploy.lock import ProcessorLock
from queued.processor.lease.heartbeat import Heartbeat, Lease, new_token
from queued.processor.lease.rescuer import Rescuer
from queued.store import schema
from queued.store.tables import CURRENT_VERSION

# How often to look whether the processors of an older release have stopped.
_UPGRADE_INTERVAL = 0.5


class StartupConnectionError(Exception):
    """Carries the first error of a processor that does not wait for its database."""


class LeaseRenewer:
    """Registers the daemon, renews its lease, and registers it again after a takeover."""

    def __init__(
        self,
        heartbeat: Heartbeat,
        rescuer: Rescuer,
        lock: ProcessorLock,
        on_lease: Callable[[Lease | None], None],
        log: Any,
        *,
        auto_migrate: bool,
        fail_fast: bool,
    ) -> None:
        """With `fail_fast`, a database that cannot be reached at the start is an error."""
        # The main thread sets it once it has seen the latest lease.
        self.acknowledged = Event()
        self.acknowledged.set()
        self._heartbeat = heartbeat
        self._rescuer = rescuer
        self._lock = lock
        self._on_lease = on_lease
        self._auto_migrate = auto_migrate
        self._fail_fast = fail_fast
        self._log = log
        self._has_registered = False
        self._logged_wait = ""

    def step(self) -> float:
        """Register, renew or publish problems, and return the time until the next step."""
        # A main thread that is stuck, say on a log that nobody reads, must not keep its lanes.
        if not self.acknowledged.wait(1):
            return 0
        if not self._heartbeat.is_due:
            self._heartbeat.publish_state()
            return self._heartbeat.until_next_step()
        try:
            lease = self._heartbeat.renew() if self._heartbeat.lease else self._register()
        except OlderProcessorRunning as error:
            if str(error) != self._logged_wait:
                self._log.warning("waiting to upgrade the tables", reason=str(error))
            self._logged_wait = str(error)
            return _UPGRADE_INTERVAL
        except DatabaseError as error:
            if self._fail_fast and not self._has_registered and not isinstance(error, Conflict):
                raise StartupConnectionError(error) from None
            raise
        self.acknowledged.clear()
        self._on_lease(lease)
        self._heartbeat.publish_state()
        return self._heartbeat.until_next_step() if lease else 0

    def _register(self) -> Lease:
        if not self._has_registered:
            database = self._heartbeat.connection.database
            version = schema.ensure_tables(database, migrate=self._auto_migrate)
            if version not in (None, CURRENT_VERSION):
                self._log.info("tables upgraded", version=CURRENT_VERSION)
        token = new_token()
        # The token is written down first: a registration whose reply is lost may have stored it.
        dead_tokens = self._lock.add_token(token)
        self._rescuer.clear_predecessors(dead_tokens, token)
        lease = self._heartbeat.register(token)
        self._lock.keep_only_token(token)
        self._has_registered = True
        return lease
