"""Runs the threads that talk to the database, so that the main thread never waits for it."""

import threading
from collections import defaultdict
from collections.abc import Callable
from math import inf
from queue import SimpleQueue
from time import monotonic
from typing import Any

from queued.errors import Conflict, DatabaseError, Refused
from queued.logs import Backoff, LogThrottle
from queued.processor.reporting.problems import Problems

_REMINDER_INTERVAL = 60.0
# A wait for a lock is ordinary until it has gone on for this long.
_CONFLICT_SECONDS = 5.0
_LONGEST_CONFLICT_DELAY = 0.1
_REFUSAL_DELAY = 1.0
# When these threads fail, other processors may be unable to renew their leases too. The failures
# of any other say nothing about that, and so must not put off a takeover.
_LEASE_THREADS = ("heartbeat", "rescuer")


class DatabaseHealth:
    """Paces the retries of all threads during an outage, and logs it in a few lines."""

    def __init__(self, log: Any) -> None:
        # When the database last seemed to be out of reach.
        self.last_failure = -inf
        self._log = log
        self._lock = threading.Lock()
        self._failing_since: dict[str, float] = {}
        self._backoffs: dict[str, Backoff] = defaultdict(lambda: Backoff(0.02, 1.0))
        # The first error is often a mere disconnect, and the lasting cause comes later.
        self._throttle = LogThrottle(_REMINDER_INTERVAL, monotonic, spacing=2)
        self._refusals = LogThrottle(_REMINDER_INTERVAL, monotonic, spacing=2)

    def failed(self, source: str, error: DatabaseError) -> float:
        """Note that a thread's work has failed, and return how long it should wait."""
        with self._lock:
            if isinstance(error, Refused):
                if self._refusals.allows(str(error)):
                    self._log.error("database refused a statement", work=source, reason=str(error))
                return _REFUSAL_DELAY
            now = monotonic()
            if source in _LEASE_THREADS:
                self.last_failure = now
            since = self._failing_since.setdefault(source, now)
            is_conflict = isinstance(error, Conflict)
            is_ordinary = is_conflict and now < since + _CONFLICT_SECONDS
            if not is_ordinary and self._throttle.allows(str(error)):
                self._log.warning("database unavailable", reason=str(error))
            delay = self._backoffs[source].next_delay()
        return min(delay, _LONGEST_CONFLICT_DELAY) if is_conflict else delay

    def succeeded(self, source: str) -> None:
        if source in self._failing_since:
            with self._lock:
                del self._failing_since[source]
                self._backoffs[source].reset()
                if not self._failing_since and self._throttle.reset():
                    self._log.warning("database is back")


class BackgroundThreads:
    """Starts named threads, and passes any error that ends one to `on_crash`."""

    def __init__(self, log: Any, on_crash: Callable[[BaseException], None]) -> None:
        self.stopped = threading.Event()
        self.health = DatabaseHealth(log)
        self.problems = Problems(log)
        self._on_crash = on_crash
        self._started: list[threading.Thread] = []

    def start(self, name: str, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._on_crash(error)

        thread = threading.Thread(target=guarded, name=f"queued {name}", daemon=True)
        self._started.append(thread)
        thread.start()

    def repeat(self, name: str, step: Callable[[], float], first_after: float = 0) -> None:
        """Call `step` until stopped. It returns the time until its next call."""

        def work() -> None:
            delay = first_after
            while not self.stopped.wait(delay):
                try:
                    delay = step()
                    self.health.succeeded(name)
                except DatabaseError as error:
                    delay = self.health.failed(name, error)

        self.start(name, work)

    def serial_executor(self, name: str) -> Callable[[Callable[[], None]], None]:
        """Start a thread that runs what it is handed, in order, and return how to hand it work.

        A ThreadPoolExecutor is joined at exit, and so would hang on a connection that is stuck.
        """
        waiting: SimpleQueue[Callable[[], None]] = SimpleQueue()

        def work() -> None:
            while True:
                waiting.get()()

        self.start(name, work)
        return waiting.put

    def join(self, seconds: float) -> None:
        self.stopped.set()
        until = monotonic() + seconds
        for thread in self._started:
            thread.join(max(0, until - monotonic()))
