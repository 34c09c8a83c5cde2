"""Keeps work that can wait to a share of the time, so that it cannot crowd out the rest."""


class TimeShare:
    """Says when such work may go on. Times are in seconds, on any one clock."""

    def __init__(self, share: float, burst: float, longest_pause: float) -> None:
        """Allow `burst` seconds of work at once, and then `share` of the time."""
        self._share = share
        self._credit = burst / share
        self._most_debt = self._credit + longest_pause
        self._paid_at = 0.0

    @property
    def resumes_at(self) -> float:
        return self._paid_at - self._credit

    def is_in_debt(self, now: float) -> bool:
        return self._paid_at > now

    def reset(self) -> None:
        """Forget the work so far."""
        self._paid_at = 0.0

    def charge(self, seconds: float, now: float) -> None:
        """Count some work. A negative time makes up for earlier work."""
        debt = max(0, self._paid_at - now) + seconds / self._share
        self._paid_at = now + min(debt, self._most_debt)
