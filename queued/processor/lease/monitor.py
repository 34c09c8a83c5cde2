"""Lets tasks run only while no other processor could take them over."""

from math import inf
from time import monotonic
from typing import Any

from queued.processor.dispatch.loop import DispatchLoop
from queued.processor.lease.heartbeat import Lease
from queued.processor.pools.guard import GuardProcess
from queued.processor.pools.supervisor import Supervisor

# The shares of a lease after which, without a renewal, we kill the workers, and the guard does.
_OWN_SHARE = 0.8
_GUARD_SHARE = 0.9


class LeaseMonitor:
    """Acts, on the main thread, on the leases that the heartbeat hands over."""

    def __init__(
        self, workers: Supervisor, guard: GuardProcess, dispatch: DispatchLoop, log: Any
    ) -> None:
        self.lease: Lease | None = None
        # When the workers must be killed. Infinite once they have been.
        self.kill_at = inf
        self._workers = workers
        self._guard = guard
        self._dispatch = dispatch
        self._log = log
        self._lost_id: int | None = None

    def allows_tasks(self, now: float) -> bool:
        return now < self.kill_at < inf

    def on_lease(self, lease: Lease | None) -> None:
        """Go by a new or renewed lease. None means that another processor has taken over."""
        if self.lease and (lease is None or lease.id != self.lease.id):
            self.on_takeover()
        if lease is None or lease.id == self._lost_id:
            return
        if self.lease is None:
            self._dispatch.use_lease(lease)
        self.lease = lease
        self.kill_at = lease.until(_OWN_SHARE)
        self._guard.allow_until(lease.until(_GUARD_SHARE))

    def enforce(self) -> None:
        """Kill the workers if the lease is about to expire.

        Call this before reaping: if the daemon was suspended, the guard has already killed them,
        and their tasks must be recorded as Interrupted, not as WorkerDied.
        """
        if self.kill_at <= monotonic():
            self.kill_at = inf
            if self._workers.busy:
                self._log.warning("lease not renewed, so tasks are interrupted")
            self._workers.interrupt("its processor could not renew its lease", idle_too=True)

    def on_takeover(self) -> None:
        """Stop and forget the running tasks, which belong to another processor now."""
        self._log.warning("lease lost", reason="another processor took over")
        self._lost_id = self.lease.id if self.lease else None
        self.lease = None
        self.kill_at = inf
        self._workers.interrupt("its processor lost its lease")
        self._workers.disown()
        self._dispatch.use_lease(None)
