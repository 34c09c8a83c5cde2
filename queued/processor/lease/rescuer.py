"""Watches the other processors, and takes over from those that are dead."""

from collections.abc import Callable, Collection, Sequence
from time import monotonic
from typing import Any

from queued.model.batch import StatusChange
from queued.model.rules import Rules
from queued.processor.background.threads import DatabaseHealth
from queued.processor.lease.heartbeat import DISPATCH, LOCK_WAIT, Heartbeat, transaction_options
from queued.processor.settings import Settings
from queued.store.backends.base import TransactionOptions
from queued.store.connection import DedicatedConnection
from queued.store.coordination import processors
from queued.store.coordination.processors import ProcessorRow
from queued.store.session import Session

_LONGEST_INTERVAL = 1.0
_SHORTEST_INTERVAL = 0.05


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

    def clear_predecessors(
        self, dead_tokens: Collection[str], token: str, lock_wait: float = LOCK_WAIT
    ) -> None:
        """Take over from the processors known or due to be dead, before ours registers.

        It runs on the heartbeat's thread, and so uses that connection.
        """
        connection = self._heartbeat.connection
        options = transaction_options(token, self._settings().processor.lease, lock_wait)
        with connection.session() as session:
            others = processors.everyone(session)
            now = session.now()
        alive = [
            other for other in others if other.token not in dead_tokens and other.expires > now
        ]
        for other in others:
            if other not in alive:
                self._take_over(connection, options, other, is_dead=other.token in dead_tokens)
        self.peers = alive

    def check_peers(self, health: DatabaseHealth) -> float:
        """Take over from peers whose lease has run out, and return the time to the next check."""
        interval = min(self._heartbeat.interval, _LONGEST_INTERVAL)
        lease = self._heartbeat.lease
        if lease is None:
            return interval
        with self.connection.session() as session:
            others = [other for other in processors.everyone(session) if other.id != lease.id]
            now = session.now() if others else 0
            self._compare_rules(session, others)
        self.peers = [other for other in others if other.expires > now]
        # After an outage the others could not renew either, and they still have their outcomes.
        if monotonic() > health.last_failure + lease.seconds / 3:
            for other in others:
                if other.expires <= now:
                    self._take_over(
                        self.connection, lease.transaction_options(), other, is_dead=False
                    )
        return max(_SHORTEST_INTERVAL, min([interval, *(p.expires - now for p in self.peers)]))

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
        with connection.transaction(options) as session:
            changes = processors.remove(
                session, database.backend, other.id, why, only_if_expired=not is_dead
            )
            database.notify(session)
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
                theirs = processors.rules_of(session, other.id)
                sections = ", ".join(ours.disagreements(theirs)) if theirs else ""
                if sections:
                    self._log.warning("settings differ", processor=other.name, sections=sections)
        self._compared = {other.id: ours for other in others}
