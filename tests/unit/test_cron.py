from datetime import datetime
from itertools import islice

import pytest

from queued.model.cron import ticks
from queued.model.errors import InvalidInput


def two_ticks_in_paris(cron, after):
    upcoming = ticks(cron, "Europe/Paris", datetime.fromisoformat(after).timestamp())
    return [tick.isoformat(" ", "minutes") for tick in islice(upcoming, 2)]


def test_a_time_that_summer_time_skips_fires_right_after_the_jump():
    found = two_ticks_in_paris("30 2 * * *", after="2026-03-29 00:00+01:00")

    assert found == ["2026-03-29 03:00+02:00", "2026-03-30 02:30+02:00"]


def test_a_time_that_the_end_of_summer_time_repeats_fires_once():
    found = two_ticks_in_paris("30 2 * * *", after="2026-10-25 00:00+02:00")

    assert found == ["2026-10-25 02:30+02:00", "2026-10-26 02:30+01:00"]


def test_during_the_repeated_hour_its_first_pass_does_not_fire_again():
    found = two_ticks_in_paris("30 2 * * *", after="2026-10-25 02:10+01:00")

    assert found[0] == "2026-10-26 02:30+01:00"


def test_a_wrong_line_is_refused_with_an_example():
    with pytest.raises(InvalidInput, match="is not a cron line"):
        ticks("61 * * * *", "UTC", 0)
