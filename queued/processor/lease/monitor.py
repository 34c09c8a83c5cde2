"""The lease as the main thread sees it: tasks run only while nobody else could take them."""

from math import inf
from time import monotonic
from typing import Any

from queued.processor.dispatch.cycle import Dispatcher
from queued.processor.dispatch.loop import DispatchLoop
from queued.processor.lease.heartbeat import TURNS, Lease
from queued.processor.pool.guard import GuardProcess
from queued.processor.pool.pool import Pool
from queued.store.connection import DedicatedConnection

# Shares of the lease, without a renewal, after which we end the workers, and the guard does.
_OWN_SHARE, _GUARD_SHARE = 0.8, 0.9


class LeaseMonitor:
    def __init__(
        self,
        pool: Pool,
        guard: GuardProcess,
        courier: DispatchLoop,
        link: DedicatedConnection,
        log: Any,
    ) -> None:
        self.lease: Lease | None = None
        # When the workers must end, unless they have.
        self.ends = inf
        self._pool = pool
        self._guard = guard
        self._courier = courier
        self._link = link
        self._log = log
        self._lost: int | None = None

    def is_good(self, now: float) -> bool:
        return now < self.ends < inf

    def renewed(self, lease: Lease | None) -> None:
        """None: another processor has taken over."""
        if self.lease and (lease is None or lease.id != self.lease.id):
            self.lose()
        if lease is None or lease.id == self._lost:
            return
        if self.lease is None:
            patience = lease.patience(TURNS)
            self._courier.serve(Dispatcher(self._link, lease.id, lease.identity, patience))
        self.lease, self.ends = lease, lease.until(_OWN_SHARE)
        self._guard.allow_until(lease.until(_GUARD_SHARE))

    def enforce(self) -> None:
        """Before all else: after a pause, the guard's work must not pass for workers' deaths."""
        if self.ends <= monotonic():
            self.ends = inf
            if self._pool.busy:
                self._log.warning("lease not renewed, so tasks are interrupted")
            self._pool.interrupt("its processor could not renew its lease", idle_too=True)

    def lose(self) -> None:
        self._log.warning("lease lost", reason="another processor took over")
        self._lost = self.lease.id if self.lease else None
        self.lease, self.ends = None, inf
        self._pool.interrupt("its processor lost its lease")
        self._pool.disown()
        self._courier.serve(None)
