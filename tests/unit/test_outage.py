from queued.logs import Backoff, LogThrottle
from tests.support.clock import Clock


def logged_seconds(throttle, clock, cause_at, seconds):
    """Fail once a second, and return the seconds at which a line was allowed."""
    logged = []
    for second in range(seconds):
        clock.now = second
        if throttle.allows(cause_at(second)):
            logged.append(second)
    return logged


def test_the_delay_doubles_up_to_the_longest_and_starts_over_after_a_reset():
    backoff = Backoff(1, 5)
    assert [backoff.next_delay() for _ in range(5)] == [1, 2, 4, 5, 5]

    backoff.reset()

    assert backoff.next_delay() == 1


def test_a_long_outage_does_not_overflow_the_delay():
    backoff = Backoff(0.1, 5)

    assert max(backoff.next_delay() for _ in range(5000)) == 5


def test_a_cause_is_logged_once_and_then_as_a_reminder():
    clock = Clock()

    assert logged_seconds(LogThrottle(60, clock), clock, lambda _: "refused", 150) == [0, 60, 120]


def test_each_cause_has_a_reminder_of_its_own():
    clock = Clock()

    logged = logged_seconds(LogThrottle(60, clock), clock, lambda second: "ab"[second % 2], 100)

    assert logged == [0, 1, 60, 61]


def test_spacing_bounds_the_log_when_every_error_reads_differently():
    clock = Clock()

    assert logged_seconds(LogThrottle(60, clock, spacing=2), clock, str, 60) == [0, 2, 6, 14, 30]


def test_a_reset_tells_whether_anything_was_logged_and_lets_the_cause_through_again():
    throttle = LogThrottle(60, Clock())
    assert not throttle.reset()
    throttle.allows("refused")

    assert throttle.reset()
    assert not throttle.reset()
    assert throttle.allows("refused")
