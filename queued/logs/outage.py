"""Paces the retries and the log lines while a database or a broker is unavailable."""

from collections.abc import Callable


class Backoff:
    """Gives the delays between attempts, which double from `first` up to `longest` seconds."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = first
        self._longest = longest
        self._delay = first

    def next_delay(self) -> float:
        delay = self._delay
        self._delay = min(delay * 2, self._longest)
        return delay

    def reset(self) -> None:
        self._delay = self._first


class LogThrottle:
    """Lets each cause of an outage be logged once, and again every `reminder` seconds.

    With `spacing`, a further cause waits that long after the last line, and twice as long for each
    one after it. That bounds the log when the text of the error differs every time.
    """

    def __init__(self, reminder: float, clock: Callable[[], float], spacing: float = 0) -> None:
        self._reminder = reminder
        self._clock = clock
        self._spacing = spacing
        self._logged: dict[str, float] = {}

    def allows(self, cause: str) -> bool:
        """Tell whether to log this cause now. If so, it counts as logged."""
        now = self._clock()
        recent = {text: at for text, at in self._logged.items() if now - at < self._reminder}
        if cause in recent:
            return False
        if recent and self._spacing:
            gap = self._spacing * 2 ** (len(recent) - 1)
            if now < max(recent.values()) + gap:
                return False
        self._logged = recent | {cause: now}
        return True

    def reset(self) -> bool:
        """End the outage. Return whether it was logged, so that its end is worth a line too."""
        was_logged = bool(self._logged)
        self._logged = {}
        return was_logged
