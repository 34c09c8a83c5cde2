"""The threads that talk to the database, so that the main thread never waits for it."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from time import monotonic
from typing import Any

from queued.model.errors import Conflict, DatabaseError

_REMINDER_INTERVAL = 60.0
# A wait for a lock is ordinary until it has gone on for this long.
_CONFLICT_PATIENCE = 5.0


class DatabaseHealth:
    """Says in a few lines that the database is away, however many threads find it so."""

    def __init__(self, log: Any) -> None:
        self.last_failure = float("-inf")
        self._log = log
        self._lock = threading.Lock()
        self._failing: dict[str, tuple[float, int]] = {}
        self._reported: float | None = None
        self._reasons: set[str] = set()

    def failed(self, source: str, error: DatabaseError) -> float:
        """Returns how long to wait before the next attempt."""
        with self._lock:
            self.last_failure = now = monotonic()
            since, count = self._failing.get(source, (now, 0))
            self._failing[source] = since, count + 1
            # The first error is often a mere disconnect, and the lasting cause comes later.
            pause = _REMINDER_INTERVAL
            if (reason := str(error)) not in self._reasons:
                pause = min(pause, 2.0 ** len(self._reasons))
            is_news = self._reported is None or now > self._reported + pause
            if is_news and (not isinstance(error, Conflict) or now > since + _CONFLICT_PATIENCE):
                self._reported = now
                if pause < _REMINDER_INTERVAL:
                    self._reasons.add(reason)
                self._log.warning("database unavailable", reason=reason)
        return min(0.02 * 2.0 ** min(count, 10), 0.1 if isinstance(error, Conflict) else 1.0)

    def succeeded(self, source: str) -> None:
        if source in self._failing:
            with self._lock:
                self._failing.pop(source, None)
                if not self._failing and self._reported is not None:
                    self._reported, self._reasons = None, set()
                    self._log.warning("database is back")


class BackgroundThreads:
    def __init__(self, outage: DatabaseHealth, crashed: Callable[[BaseException], None]) -> None:
        self.stopped = threading.Event()
        self.outage = outage
        self._crashed = crashed
        self._started: list[threading.Thread] = []

    def start(self, name: str, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._crashed(error)

        self._started.append(threading.Thread(target=guarded, name=f"queued {name}", daemon=True))
        self._started[-1].start()

    def repeat(self, name: str, step: Callable[[], float], first_after: float = 0) -> None:
        """Call `step` until stopped. It returns the time until its next call."""

        def work() -> None:
            delay = first_after
            while not self.stopped.wait(delay):
                try:
                    delay = step()
                    self.outage.succeeded(name)
                except DatabaseError as error:
                    delay = self.outage.failed(name, error)

        self.start(name, work)

    def errands(self, name: str) -> Callable[[Callable[[], None]], None]:
        """A thread that runs what it is handed, in order."""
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
