"""Slows down the guessing of passwords."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

FREE_GUESSES = 5
LONGEST_WAIT = 30
_FORGOTTEN_AFTER = 600
_MOST_CLIENTS = 10_000


class _Failures(NamedTuple):
    """Counts one client's wrong passwords. `guess` is a hash of the latest, made `at`."""

    guesses: int
    guess: int
    at: float


class Throttle:
    """Makes a client wait after a few wrong passwords, twice as long after each further one."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._failures: dict[str, _Failures] = {}

    def attempt(self, client: str, guess: str, *, is_right: bool) -> float:
        """Note an attempt. Returns 0, or for how many more seconds the client gets no verdict."""
        with self._lock:
            now = self._clock()
            last = self._failures.get(client)
            count = last.guesses if last and now < last.at + _FORGOTTEN_AFTER else 0
            if last and count >= FREE_GUESSES:
                wait: float = min(2 ** min(count - FREE_GUESSES, 10), LONGEST_WAIT)
                if now < last.at + wait:
                    return last.at + wait - now
            # A program that repeats an outdated password is not guessing.
            if not is_right and not (last and last.guess == hash(guess)):
                self._failures.pop(client, None)
                self._failures[client] = _Failures(count + 1, hash(guess), now)
                if len(self._failures) > _MOST_CLIENTS:
                    del self._failures[next(iter(self._failures))]
            return 0
