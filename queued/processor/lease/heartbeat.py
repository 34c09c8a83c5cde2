"""A processor's lease, and taking over from those whose lease has run out."""

import os
import secrets
import socket
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

from queued.model.batch import StatusChange
from queued.model.rules import Rules
from queued.processor.background.threads import DatabaseHealth
from queued.store.backends.base import TransactionOptions
from queued.store.connection import DedicatedConnection
from queued.store.coordination import processors
from queued.store.coordination.processors import ProcessorInfo, ProcessorRow
from queued.store.database import Database

_RENEWALS_PER_LEASE = 5
_LOCK_WAIT = 1.0


class Profile(NamedTuple):
    """What a processor tells the others about itself."""

    name: str
    categories: Sequence[str]
    workers: int
    rules: Rules
    lease: float
    # Whether clients should go by its rules.
    shares_rules: bool = True


class Lease(NamedTuple):
    id: int
    identity: ProcessorInfo
    # On the monotonic clock, from before the database was asked: never later than it believes.
    since: float
    seconds: float

    def until(self, share: float) -> float:
        return self.since + self.seconds * share

    def patience(self, role: str = "", lock_wait: float = _LOCK_WAIT) -> TransactionOptions:
        return TransactionOptions(lock_wait, max(self.seconds / 3, 5), self.identity.token + role)


TURNS = " turns"


class Membership:
    def __init__(
        self,
        database: Database,
        profile: Profile,
        log: Any,
        took_over: Callable[[list[StatusChange]], None],
    ) -> None:
        self.profile = profile
        self.lease: Lease | None = None
        self.peers: list[ProcessorRow] = []
        self.lease_link, self.peers_link = (
            DedicatedConnection(database),
            DedicatedConnection(database),
        )
        self._backend = database.backend
        self._log = log
        self._took_over = took_over
        self._described: Profile | None = None
        self._compared: dict[int, Rules] = {}

    @property
    def renewal_interval(self) -> float:
        return self.profile.lease / _RENEWALS_PER_LEASE

    def join(self, dead_tokens: Sequence[str], token: str, lock_wait: float = _LOCK_WAIT) -> Lease:
        """Register, and clear away the processors that are known, or due, to be dead."""
        profile, link = self.profile, self.lease_link
        with link.session() as session:
            others = processors.everyone(session)
            now = session.now()
        patience = TransactionOptions(lock_wait, max(profile.lease / 3, 5), token)
        for other in others:
            is_dead = other.token in dead_tokens
            if is_dead or other.expires <= now:
                self._take_over(link, patience, other, only_if_expired=not is_dead)
        identity, since = self._identity(profile, token), monotonic()
        with link.transaction(patience) as session:
            me = processors.register(session, identity, profile.rules, profile.lease)
            if profile.shares_rules:
                processors.share_rules(session, profile.rules)
        self.peers = [o for o in others if o.token not in dead_tokens and o.expires > now]
        self.lease, self._described = Lease(me, identity, since, profile.lease), profile
        return self.lease

    def renew(self, lease: Lease) -> Lease | None:
        """None once another processor has taken over."""
        profile, since = self.profile, monotonic()
        identity = self._identity(profile, lease.identity.token)
        with self.lease_link.transaction(lease.patience()) as session:
            is_ours = processors.renew(session, lease.id, profile.lease)
            if is_ours and profile is not self._described:
                processors.describe(session, lease.id, identity, profile.rules)
                processors.share_rules(session, profile.rules)
        self._described = profile
        self.lease = Lease(lease.id, identity, since, profile.lease) if is_ours else None
        return self.lease

    def leave(
        self, link: DedicatedConnection, lease: Lease, lock_wait: float = _LOCK_WAIT
    ) -> list[StatusChange]:
        with link.transaction(lease.patience(TURNS, lock_wait)) as session:
            endings = processors.remove(session, self._backend, lease.id, "its processor stopped")
            link.database.notify(session, lease.identity.token)
        return endings or []

    def look_around(self, outage: DatabaseHealth) -> float:
        """Returns the time until the next look."""
        interval = min(self.renewal_interval, 1.0)
        if (lease := self.lease) is None:
            return interval
        with self.peers_link.session() as session:
            others = [other for other in processors.everyone(session) if other.id != lease.id]
            now = session.now() if others else 0
            self._compare_rules(session, others)
        self.peers = [other for other in others if other.expires > now]
        # After an outage the others could not renew either, and they still have their outcomes.
        if monotonic() > outage.last_failure + lease.seconds / 3:
            for other in others:
                if other.expires <= now:
                    self._take_over(self.peers_link, lease.patience(), other, only_if_expired=True)
        return max(0.05, min([interval, *(peer.expires - now for peer in self.peers)]))

    def close(self) -> None:
        self.lease_link.close()
        self.peers_link.close()

    def _take_over(
        self,
        link: DedicatedConnection,
        patience: TransactionOptions,
        other: ProcessorRow,
        *,
        only_if_expired: bool,
    ) -> None:
        with link.session() as session:
            # A stopped processor's open transaction would be in the way.
            self._backend.end_transactions(session, [other.token, other.token + TURNS])
        why = "lost its lease" if only_if_expired else "died"
        with link.transaction(patience) as session:
            endings = processors.remove(
                session,
                self._backend,
                other.id,
                f'its processor "{other.name}" {why}',
                only_if_expired=only_if_expired,
            )
            link.database.notify(session)
        if endings is not None:
            self._log.warning(
                "took over", processor=other.name, host=other.host, tasks=len(endings)
            )
            self._took_over(endings)

    def _compare_rules(self, session: Any, others: list[ProcessorRow]) -> None:
        ours = self.profile.rules
        for other in others:
            if self._compared.get(other.id) is not ours:
                theirs = processors.rules_of(session, other.id)
                if theirs and (sections := ours.disagreements(theirs)):
                    self._log.warning(
                        "settings differ", processor=other.name, sections=", ".join(sections)
                    )
        self._compared = {other.id: ours for other in others}

    def _identity(self, profile: Profile, token: str) -> ProcessorInfo:
        host, pid = socket.gethostname(), os.getpid()
        return ProcessorInfo(token, profile.name, host, pid, profile.workers, profile.categories)


def new_token() -> str:
    return secrets.token_hex(12)
