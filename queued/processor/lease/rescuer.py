"""Watches the other processors, and takes over from those that are dead."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from math import inf
from time import monotonic
from typing import Any

from queued.domain.batch import StatusChange
from queued.domain.clock import is_future
from queued.domain.rules import Rules
from queued.errors import Conflict, DatabaseError
from queued.processor.background.threads import DatabaseHealth
from queued.processor.lease.heartbeat import (
    DISPATCH,
    LOCK_WAIT,
    Heartbeat,
    Lease,
    transaction_options,
)
from queued.processor.lease.removal import remove_processor, rescue_orphans
from queued.processor.reporting.outcome_log import log_corrections
from queued.processor.reporting.problems import LASTING_SECONDS
from queued.processor.settings import Settings
from queued.reports.types import Problem
from queued.store.backends.base import TransactionOptions
from queued.store.database import DedicatedConnection
from queued.store.processors import leases, orphans
from queued.store.processors.leases import ProcessorRow
from queued.store.session import Session

_LONGEST_INTERVAL = 1.0
_SHORTEST_INTERVAL = 0.05
_ORPHANS_INTERVAL = 2.0


class Rescuer:
    """Keeps the list of live peers, and frees the lanes and tasks of the others."""

    def __init__(
        self,
        heartbeat: Heartbeat,
        settings: Callable[[], Settings],
        log: Any,
        on_takeover: Callable[[list[StatusChange]], None],
    ) -> None:
        self.peers: Sequence[ProcessorRow] = ()
        self.connection = DedicatedConnection(heartbeat.connection.database)
        self._heartbeat = heartbeat
        self._settings = settings
        self._log = log
        self._on_takeover = on_takeover
        # For each peer, the rules of ours that its own were last compared with.
        self._compared: dict[int, Rules] = {}
        # For each dead peer whose takeover fails, since when it has.
        self._failing_since: dict[int, float] = {}
        self._orphans_at = 0.0
        # The database's clock minus the monotonic one, and when that last jumped ahead.
        self._clock_offset = inf
        self._jumped_at = -inf

    def clear_predecessors(
        self, dead_tokens: Collection[str], token: str, lock_wait: float = LOCK_WAIT
    ) -> None:
        """Take over from the processors known or due to be dead, before ours registers.

        It runs on the heartbeat's thread, and so uses that connection.
        """
        connection = self._heartbeat.connection
        options = transaction_options(token, self._settings().processor.lease, lock_wait)
        with connection.session() as session:
            others = leases.everyone(session)
            now = session.now()
        alive = [
            other for other in others if other.token not in dead_tokens and other.expires > now
        ]
        for other in others:
            if other not in alive:
                self._take_over(connection, options, other, is_dead=other.token in dead_tokens)
        self.peers = alive
        with contextlib.suppress(Conflict):
            self._rescue_orphans(connection, options)

    def check_peers(self, health: DatabaseHealth) -> float:
        """Take over from peers whose lease has run out, and return the time to the next check."""
        interval = min(self._heartbeat.interval, _LONGEST_INTERVAL)
        lease = self._heartbeat.lease
        if lease is None:
            return interval
        with self.connection.session() as session:
            others = [other for other in leases.everyone(session) if other.id != lease.id]
            now = session.now() if others else 0
            self._compare_rules(session, others)
        self.peers = [other for other in others if other.expires > now]
        if others:
            self._allow_for_fast_clock(others, now, lease)
        # After an outage the others could not renew either, and they still have their outcomes.
        # Nor have they had time to, if it is a jump of the clock that has ended their leases.
        if monotonic() > max(health.last_failure, self._jumped_at) + lease.seconds / 3:
            expired = [other for other in others if other.expires <= now]
            self._take_over_each(expired, lease.transaction_options(), health)
        if self._orphans_at <= monotonic():
            with contextlib.suppress(Conflict):
                self._rescue_orphans(self.connection, lease.transaction_options())
        return max(_SHORTEST_INTERVAL, min([interval, *(p.expires - now for p in self.peers)]))

    def _allow_for_fast_clock(self, others: list[ProcessorRow], now: float, lease: Lease) -> None:
        """Note if the clock has jumped ahead, and correct the leases from when it was fast."""
        offset = now - monotonic()
        if offset > self._clock_offset + lease.seconds / 2:
            self._jumped_at = monotonic()
        self._clock_offset = offset
        for other in others:
            if is_future(other.renewed, now):
                with self.connection.transaction(lease.transaction_options()) as session:
                    is_corrected = leases.correct_lease(session, other)
                if is_corrected:
                    log_corrections(self._log, {"leases": 1})

    def _take_over_each(
        self, expired: list[ProcessorRow], options: TransactionOptions, health: DatabaseHealth
    ) -> None:
        """Take over from several processors. A failure with one does not hold up the others."""
        problems = []
        failing_since = {}
        for other in expired:
            try:
                self._take_over(self.connection, options, other, is_dead=False)
            except DatabaseError as error:
                health.failed("takeover", error)
                failing_since[other.id] = self._failing_since.get(other.id, monotonic())
                if failing_since[other.id] + LASTING_SECONDS <= monotonic():
                    message = f'cannot take over from "{other.name}": {error}'
                    problems.append(Problem("takeover", message))
        self._failing_since = failing_since
        if not failing_since:
            health.succeeded("takeover")
        self._heartbeat.problems.report("takeover", problems)

    def _rescue_orphans(self, connection: DedicatedConnection, options: TransactionOptions) -> None:
        """Try again to interrupt the tasks that the database refused to at a takeover."""
        self._orphans_at = monotonic() + _ORPHANS_INTERVAL
        with connection.session() as session:
            found = orphans.everyone(session)
        problems = []
        for left in found:
            changes, stalled = rescue_orphans(connection, options, left)
            problems += stalled
            if changes:
                self._on_takeover(changes)
        self._heartbeat.problems.report("orphans", problems)

    def _take_over(
        self,
        connection: DedicatedConnection,
        options: TransactionOptions,
        other: ProcessorRow,
        *,
        is_dead: bool,
    ) -> None:
        """Remove a processor. Unless it is known to be dead, a renewal in the meantime saves it."""
        database = connection.database
        with connection.session() as session:
            # A stopped processor's open transaction would be in the way.
            database.backend.end_transactions(session, [other.token, other.token + DISPATCH])
        why = f'its processor "{other.name}" {"died" if is_dead else "lost its lease"}'
        changes = remove_processor(connection, options, other.id, why, only_if_expired=not is_dead)
        if changes is not None:
            self._log.warning(
                "took over", processor=other.name, host=other.host, tasks=len(changes)
            )
            self._on_takeover(changes)

    def _compare_rules(self, session: Session, others: list[ProcessorRow]) -> None:
        """Warn once of each peer whose categories or limits differ from ours."""
        ours = self._settings().rules
        for other in others:
            if self._compared.get(other.id) is not ours:
                theirs = leases.rules_of(session, other.id)
                sections = ", ".join(ours.disagreements(theirs)) if theirs else ""
                if sections:
                    self._log.warning("settings differ", processor=other.name, sections=sections)
        self._compared = {other.id: ours for other in others}
