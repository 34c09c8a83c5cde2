"""Durations fall in the right buckets, and percentiles are within their bucket."""

import random
from bisect import bisect_left

import pytest

from queued.reports.timings import BOUNDS, Histogram


def test_a_bound_belongs_to_its_own_bucket_and_the_last_takes_the_rest():
    counts = Histogram.of([0, 0.001, 0.0011, 1e9]).counts

    assert (counts[0], counts[1], counts[-1], sum(counts)) == (2, 1, 1, 4)


@pytest.mark.parametrize("seed", range(20))
def test_a_percentile_is_in_the_bucket_of_the_true_one(seed):
    chance = random.Random(seed)
    durations = sorted(10 ** chance.uniform(-4, 3) for _ in range(100))

    for percent in 50, 95:
        estimate = Histogram.of(durations).percentile(percent)
        assert bisect_left(BOUNDS, estimate) == bisect_left(BOUNDS, durations[percent - 1])


def test_there_is_no_percentile_of_nothing_and_none_beyond_the_last_bound():
    assert Histogram.of([]).percentile(50) is None
    assert Histogram.of([1e9]).percentile(50) == BOUNDS[-1]
