"""Keeps the times and counts by which the daemon stops."""

from math import inf

from queued.processor.settings import Options

# How long a stopping daemon tries to store its last outcomes, once the tasks have had their time.
FLUSH_TIMEOUT = 3.0


class Shutdown:
    """Says when the daemon starts no more tasks, interrupts those that run, and gives up.

    All times are on the monotonic clock.
    """

    def __init__(self, options: Options, now: float) -> None:
        # True once no more tasks may start.
        self.is_closing = False
        # The claimed tasks, less those that were handed back. It counts towards --max-tasks.
        self.tasks_started = 0
        self._max_tasks = options.max_tasks
        self._close_at = inf if options.max_time is None else now + options.max_time
        self._interrupt_at = self._give_up_at = inf

    @property
    def was_requested(self) -> bool:
        return self._give_up_at < inf

    @property
    def tasks_left(self) -> int | None:
        """Return how many more starts --max-tasks allows, or None without that flag."""
        return None if self._max_tasks is None else self._max_tasks - self.tasks_started

    @property
    def next_at(self) -> float:
        """Return when time alone changes one of the answers."""
        return min(self._interrupt_at, self._give_up_at if self.is_closing else self._close_at)

    def request(self, now: float, grace: float) -> None:
        """Give the running tasks so many more seconds."""
        self._interrupt_at = now + grace
        self._give_up_at = self._interrupt_at + FLUSH_TIMEOUT

    def take_due_interrupt(self, now: float) -> bool:
        """Tell whether the running tasks' time is up. It says so only once for each request."""
        is_due = self._interrupt_at <= now
        if is_due:
            self._interrupt_at = inf
        return is_due

    def is_past_max_time(self, now: float) -> bool:
        return self._close_at <= now

    def must_give_up(self, now: float) -> bool:
        """Tell whether the daemon must exit, even with outcomes that are not stored."""
        return self._give_up_at <= now
