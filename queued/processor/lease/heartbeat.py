"""Registers a processor in the database, and renews its lease."""

import contextlib
import os
import secrets
import socket
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from queued.domain.batch import StatusChange
from queued.errors import Conflict, DatabaseError
from queued.processor.lease.removal import remove_processor
from queued.processor.reporting.problems import Problems
from queued.processor.settings import Settings
from queued.reports.types import Problem
from queued.store import shared_rules
from queued.store.backends.base import TransactionOptions
from queued.store.database import Database, DedicatedConnection
from queued.store.processors import leases
from queued.store.processors.leases import ProcessorInfo

# Added to a processor's token, it names the transactions of its dispatch cycles.
DISPATCH = " dispatch"
LOCK_WAIT = 1.0

_RENEWALS_PER_LEASE = 5
# How soon a change of the processor's problems or slots is published.
_PUBLISH_INTERVAL = 1.0


class Lease(NamedTuple):
    """Says until when a processor may hold lanes and run tasks. Each renewal makes a new one."""

    # The id of the processor's row. It changes when the processor registers again.
    id: int
    token: str
    # On the monotonic clock, from before the database was asked: never later than that believes.
    since: float
    seconds: float

    def until(self, share: float) -> float:
        """Return when that share of the lease will have passed, on the monotonic clock."""
        return self.since + self.seconds * share

    def transaction_options(
        self, role: str = "", lock_wait: float = LOCK_WAIT
    ) -> TransactionOptions:
        return transaction_options(self.token + role, self.seconds, lock_wait)


def transaction_options(token: str, lease_seconds: float, lock_wait: float) -> TransactionOptions:
    """Return the options with which a frozen processor's transaction ends within its lease."""
    max_idle = max(lease_seconds / 3, min(lease_seconds, 5))
    return TransactionOptions(lock_wait, max_idle, token)


def new_token() -> str:
    return secrets.token_hex(12)


class Heartbeat:
    """Owns the lease. Only the heartbeat thread replaces `lease`, and any thread may read it."""

    def __init__(
        self, database: Database, settings: Callable[[], Settings], problems: Problems
    ) -> None:
        self.lease: Lease | None = None
        self.connection = DedicatedConnection(database)
        # The daemon's main thread keeps it up to date.
        self.slots_in_use = 0
        self._settings = settings
        self._stored_settings: Settings | None = None
        self.problems = problems
        self._published: tuple[list[Problem], int] = [], 0

    @property
    def interval(self) -> float:
        return self._settings().processor.lease / _RENEWALS_PER_LEASE

    @property
    def is_due(self) -> bool:
        """Tell whether it is time to renew the lease, or there is none."""
        return self.lease is None or self._due_at(self.lease) <= monotonic()

    def transaction_options(self) -> TransactionOptions | None:
        """Return the options for a transaction under the lease, or None while there is none."""
        lease = self.lease
        return lease and lease.transaction_options()

    def until_next_step(self) -> float:
        """Return the time until the lease is due, or problems may need publishing."""
        due_in = self._due_at(self.lease) - monotonic() if self.lease else _PUBLISH_INTERVAL
        return min(max(0, due_in), _PUBLISH_INTERVAL)

    def _due_at(self, lease: Lease) -> float:
        # A reload may have changed the length of a lease since this one began.
        return lease.since + min(self.interval, lease.seconds / _RENEWALS_PER_LEASE)

    def register(self, token: str, lock_wait: float = LOCK_WAIT) -> Lease:
        settings = self._settings()
        seconds = settings.processor.lease
        since = monotonic()
        with self.connection.transaction(transaction_options(token, seconds, lock_wait)) as session:
            processor_id = leases.register(session, _info(settings, token), settings.rules, seconds)
            if settings.shares_rules:
                shared_rules.write(session, settings.rules)
        self._stored_settings = settings
        self._published = [], 0
        self.lease = Lease(processor_id, token, since, seconds)
        return self.lease

    def renew(self) -> Lease | None:
        """Renew the lease, and store settings that have changed. Returns None after a takeover."""
        lease = self.lease
        if lease is None:
            return None
        settings = self._settings()
        renewed = lease._replace(since=monotonic(), seconds=settings.processor.lease)
        try:
            is_ours = self._store_renewal(renewed, settings)
        except Conflict:
            # An extension counts only if the lease outlasted it. Else a takeover may have begun.
            backend = self.connection.database.backend
            if not backend.extend_lease(lease.id, renewed.seconds) or monotonic() > lease.until(1):
                raise
            is_ours = True
        self.lease = renewed if is_ours else None
        return self.lease

    def _store_renewal(self, lease: Lease, settings: Settings) -> bool:
        with self.connection.transaction(self.brief_options(lease)) as session:
            is_ours = leases.renew(session, lease.id, lease.seconds)
            if is_ours and settings is not self._stored_settings:
                leases.describe(session, lease.id, _info(settings, lease.token), settings.rules)
                shared_rules.write(session, settings.rules)
        self._stored_settings = settings
        return is_ours

    def publish_state(self) -> None:
        """Store the problems and slots if they have changed. A later call makes up a failure."""
        lease = self.lease
        current = self.problems.current, self.slots_in_use
        if lease and current != self._published:
            with contextlib.suppress(DatabaseError):
                with self.connection.transaction(self.brief_options(lease)) as session:
                    leases.publish(session, lease.id, *current)
                self._published = current

    def brief_options(self, lease: Lease) -> TransactionOptions:
        """Return options that wait so briefly for a lock that the next renewal is still in time."""
        return lease.transaction_options(lock_wait=min(LOCK_WAIT, self.interval / 2))


def leave(
    connection: DedicatedConnection, lease: Lease, lock_wait: float = LOCK_WAIT
) -> list[StatusChange]:
    """Give up a lease and its lanes, and interrupt any task that is still claimed under it."""
    options = lease.transaction_options(DISPATCH, lock_wait)
    why = "its processor stopped"
    return remove_processor(connection, options, lease.id, why, sender=lease.token) or []


def _info(settings: Settings, token: str) -> ProcessorInfo:
    workers = settings.processor.workers
    return ProcessorInfo(
        token,
        settings.name,
        socket.gethostname(),
        os.getpid(),
        workers,
        settings.categories,
        settings.slots,
    )
