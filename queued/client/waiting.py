"""Decides how often a client looks at a task that it is waiting for."""

import math
import time
from collections.abc import Iterator

from queued.model.errors import WaitTimeout
from queued.model.times import Duration, parse_duration

_SHORTEST = 0.005
_LONGEST = 0.25


def pauses_until(timeout: Duration | None, task_id: int) -> Iterator[float]:
    """Yield the seconds to sleep before each look, and raise WaitTimeout at the end.

    Each pause is a tenth of the wait so far, so that a quick task is seen quickly.
    """
    seconds = math.inf if timeout is None else parse_duration(timeout)
    start = time.monotonic()

    def pauses() -> Iterator[float]:
        while (waited := time.monotonic() - start) < seconds:
            yield min(max(waited / 10, _SHORTEST), _LONGEST, seconds - waited)
        raise WaitTimeout(
            f"task {task_id} is not final after {seconds:g} s; it stays in the queue, "
            f"and `queue show {task_id}` says what it is waiting for"
        )

    return pauses()
