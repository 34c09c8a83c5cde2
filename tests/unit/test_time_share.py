"""Work that can wait keeps to its share of the time."""

import pytest

from queued.domain.time_share import TimeShare


def test_a_burst_goes_on_at_once_and_then_the_share_holds():
    budget, now, starts = TimeShare(0.2, burst=0.05, longest_pause=1), 100.0, []
    for _ in range(1000):
        now = max(now, budget.resumes_at)
        starts.append(now)
        budget.charge(0.01, now)
        now += 0.01

    assert starts[4] == pytest.approx(100.04)
    assert 10 / (now - 100) == pytest.approx(0.2, rel=0.01)


def test_no_pause_is_longer_than_the_longest():
    budget = TimeShare(0.2, burst=0.05, longest_pause=1)

    budget.charge(60, now=100)

    assert budget.resumes_at == pytest.approx(101)
