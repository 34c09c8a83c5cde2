import random

import pytest

from queued.domain.rate import Rate, parse_rate
from queued.errors import InvalidInput


@pytest.mark.parametrize(
    ("text", "rate"), [("5/s", (5, 1)), ("100 / h", (100, 3600)), ("20/10m", (20, 600))]
)
def test_a_rate_is_a_count_and_a_period(text, rate):
    assert parse_rate(text) == rate


@pytest.mark.parametrize("text", ["", "5", "5/", "0/s", "-1/s", "1.5/s", "5/0s", "5/often"])
def test_other_text_is_refused_with_an_example(text):
    with pytest.raises(InvalidInput, match='like "5/s"'):
        parse_rate(text)


def test_a_full_window_allows_the_next_start_when_its_oldest_leaves():
    rate = Rate(3, 10)
    starts = [(100.0, 2), (104.0, 1)]

    assert rate.allowance(starts, now=109) == 0
    assert rate.next_start(starts, now=109) == 110
    assert rate.allowance(starts, now=110) == 2
    assert rate.next_start(starts, now=111) == 111


@pytest.mark.parametrize("seed", range(5))
def test_a_greedy_caller_gets_nearly_the_rate_and_never_more(seed):
    chance = random.Random(seed)
    rate = Rate(chance.randint(1, 400), period=10)
    log, started = [], []
    now = 0.0

    while now < 100:
        if count := min(rate.allowance(log, now), chance.randint(1, 3)):
            log = rate.record(log, now, count)
            started += [now] * count
        assert len(log) <= 102
        now += chance.uniform(0, 0.04)

    spans = zip(started, started[rate.starts_allowed :], strict=False)
    assert min(last - first for first, last in spans) >= rate.period
    assert len(started) >= 9 * rate.starts_allowed
