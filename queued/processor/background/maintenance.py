"""The daemon's standing work in the database, each kind in a thread of its own."""

from collections.abc import Callable, Iterator
from threading import Event
from time import monotonic
from typing import Any

from queued.config.settings import Config
from queued.model.errors import Conflict, DatabaseError, QueuedError
from queued.processor.background.threads import BackgroundThreads
from queued.processor.lease.heartbeat import Lease, Membership, new_token
from queued.processor.lock import ProcessorLock
from queued.processor.reporting.metrics import MetricsBuffer
from queued.store import schema
from queued.store.backends.notifier import ListenUnsupported
from queued.store.backends.registry import parse_url
from queued.store.connection import DedicatedConnection
from queued.store.coordination import blocking
from queued.store.database import Database
from queued.store.tasks import pruning

_CHORES_INTERVAL = 2.0
_CLEANUP_INTERVAL = 60.0
_LISTEN_RETRY = 1.0
# Longer than the listener stays silent on a good line.
_DEAF_SECONDS = 20.0


class Upkeep:
    def __init__(
        self,
        config: Config,
        database: Database,
        membership: Membership,
        lock: ProcessorLock,
        threads: BackgroundThreads,
        log: Any,
    ) -> None:
        self.config = config
        self.tally = MetricsBuffer()
        self.chores_link = DedicatedConnection(database)
        # Set by the main thread once it has heard of the latest renewal.
        self.heeded = Event()
        self._database = database
        self._membership = membership
        self._lock = lock
        self._threads = threads
        self._log = log
        self._tokens = lock.dead_tokens()
        self._has_joined = False
        self._file: object = None
        self._parked_cursor = ""
        self._deleting: Iterator[int] | None = None

    def start(
        self, leased: Callable[[Lease | None], None], wake: Callable[[], None], *, impatient: bool
    ) -> None:
        """`leased` hears of each renewal, and of a takeover as None.

        If `impatient`, a database that cannot be reached at first is an error.
        """

        def hold_lease() -> float:
            try:
                return self._hold_lease(leased, wake)
            except DatabaseError as error:
                if impatient and not self._has_joined and not isinstance(error, Conflict):
                    raise StartupConnectionError(error) from None
                raise

        self._threads.repeat("lease", hold_lease)

    def _hold_lease(
        self, leased: Callable[[Lease | None], None], wake: Callable[[], None]
    ) -> float:
        membership = self._membership
        # A main thread that is stuck, say on a log that nobody reads, must not keep its lanes.
        if self._has_joined and not self.heeded.wait(1):
            return 0
        lease = membership.renew(membership.lease) if membership.lease else self._join()
        self.heeded.clear()
        leased(lease)
        if not self._has_joined:
            self._has_joined = True
            threads = self._threads
            threads.repeat("peers", lambda: membership.look_around(threads.outage))
            threads.repeat("chores", lambda: self._do_chores(wake), _CHORES_INTERVAL / 4)
            threads.repeat("cleanup", self._delete_finished)
            if self._database.notifier.can_listen:
                threads.start("listener", lambda: self._listen(wake))
        return membership.renewal_interval if lease else 0

    def _join(self) -> Lease:
        if not self._has_joined:
            allowed = self.config.auto_migrate
            schema.ensure_tables(self._database, create=allowed, upgrade=allowed)
            self._file = self._database.backend.file_identity()
        # Written down first: a join whose reply is lost may have registered it.
        dead, token = list(self._tokens[-50:]), new_token()
        self._tokens = [*self._tokens[:25], *self._tokens[25:][-24:], token]
        self._lock.remember(self._tokens)
        lease = self._membership.join(dead, token)
        self._tokens = [token]
        self._lock.remember(self._tokens)
        return lease

    def _do_chores(self, wake: Callable[[], None]) -> float:
        if self._database.backend.file_identity() != self._file:
            # Our connections still have the old file, which no producer will write to again.
            raise QueuedError(
                f"the database {self._database} was deleted or replaced; start the processor again"
            )
        if (lease := self._membership.lease) is None:
            return _CHORES_INTERVAL
        self.tally.store(self.chores_link, lease.patience())
        rules = self._membership.profile.rules
        with self.chores_link.session() as session:
            freed, cursor = blocking.parked_without_cause(session, rules, self._parked_cursor)
        if freed:
            with self.chores_link.transaction(lease.patience()) as session:
                blocking.unpark(session, freed)
            wake()
        self._parked_cursor = cursor
        # With many pages to review, a page every so often costs little.
        return 0.1 if cursor else min(_CHORES_INTERVAL, self.config.processor.poll_interval)

    def _delete_finished(self) -> float:
        if (age := self.config.processor.keep_finished) is None:
            return _CHORES_INTERVAL
        steps, self._deleting, began = self._deleting, None, monotonic()
        if steps is None:
            with self._database.session() as session:
                steps = pruning.delete_finished(self._database, session.now() - age)
        if next(steps, None) is None:
            return min(max(age / 4, 1), _CLEANUP_INTERVAL)
        self._deleting = steps
        return monotonic() - began  # Half of the time is left to others.

    def _listen(self, wake: Callable[[], None]) -> None:
        stopped, last_heard, has_warned = self._threads.stopped, monotonic(), False
        url = parse_url(self.config.listen_url, "listen_url") if self.config.listen_url else None

        def heard(sender: str) -> None:
            nonlocal last_heard, has_warned
            last_heard, has_warned, lease = monotonic(), False, self._membership.lease
            if lease is None or sender != lease.identity.token:
                wake()

        while not stopped.is_set():
            try:
                with self._database.errors():
                    self._database.notifier.listen(heard, stopped, url)
            except DatabaseError as error:
                # An outage explains it, and is reported as such.
                deaf_since = max(last_heard, self._threads.outage.last_failure)
                is_lasting = (
                    isinstance(error, ListenUnsupported) or monotonic() > deaf_since + _DEAF_SECONDS
                )
                if is_lasting and not has_warned:
                    has_warned = True
                    self._log.warning("no wake-ups, so polling only", reason=str(error))
                stopped.wait(_LISTEN_RETRY * (10 if is_lasting else 1))


class StartupConnectionError(Exception):
    """Carries the first error of a processor that does not wait for its database."""
