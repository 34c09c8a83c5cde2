from datetime import datetime
from itertools import combinations, islice

import pytest

from queued.errors import InvalidInput
from queued.parsing.cron import meaning, standard_cron, ticks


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


@pytest.mark.parametrize("night", ["2026-03-29 00:00+01:00", "2026-10-25 00:00+02:00"])
@pytest.mark.parametrize(
    "spellings",
    [
        ["30 2 * * *", "0 30 2 * * *", "0 30 2 ? * *", "30 2 1-31 * 0-6"],
        ["0,30 2 * * *", "*/30 2 * * *", "0 0/30 2 * * ?"],
        ["0 * * * *", "0 0-23 * * *", "0 0 */1 * * *", "@hourly"],
        ["0 */2 * * *", "0 0-22/2 * * *"],
    ],
    ids=lambda spellings: spellings[0],
)
def test_every_spelling_of_a_line_has_the_same_ticks(spellings, night):
    def ticks_one_by_one(line):
        found = [datetime.fromisoformat(night).timestamp()]
        while len(found) < 7:
            found.append(next(ticks(line, "Europe/Paris", found[-1])).timestamp())
        at_once = islice(ticks(line, "Europe/Paris", found[0]), 6)
        assert [tick.timestamp() for tick in at_once] == found[1:]
        return found

    first, *others = map(standard_cron, spellings)

    for other in others:
        assert ticks_one_by_one(other) == ticks_one_by_one(first)
        assert meaning(other) == meaning(first)


def test_lines_for_different_days_differ_in_meaning():
    lines = ["0 0 * * *", "0 0 1 * *", "0 0 * * 1", "0 0 1 * 1", "0 0 */31 * 1"]

    assert all(meaning(a) != meaning(b) for a, b in combinations(lines, 2))


@pytest.mark.parametrize(
    ("written", "standard"),
    [
        ("0  3 * * mon-fri", "0  3 * * mon-fri"),
        ("0 9 * * Monday,Friday", "0 9 * * MON,FRI"),
        ("0 9 * April-July FRI#3", "0 9 * APR-JUL FRI#3"),
        ("0 22-4/2 LW jul *", "0 22,0,2,4 LW JUL *"),
        ("0 9 * * 7-2", "0 9 * * 0,1,2"),
        ("0 9 * * SAT-SUN", "0 9 * * 6,0"),
        ("0 22-2 * November-February *", "0 22,23,0,1,2 * 11,12,1,2 *"),
        ("0 15 10 ? * MON-FRI *", "0 15 10 * * MON-FRI"),
        ("0 0 12 ? * FRIL", "0 0 12 * * 5L"),
        ("0 3 ? * 1", "0 3 * * 1"),
        ("cron(0 12 * * ? *)", "0 12 * * *"),
        ("0 18 ? * MON-FRI *", "0 18 * * MON-FRI"),
        ("/5 * * * *", "*/5 * * * *"),
        ("daily", "0 0 * * *"),
    ],
)
def test_another_schedulers_line_is_read(written, standard):
    assert standard_cron(written) == standard


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("0 0 9 ? * 2-6", "name the days"),
        ("cron(0 9 ? * 6#3 *)", "name the days"),
        ("0 0 9 * * ? 2030", "can only be"),
        ("@every 15m", "five fields"),
        ("@reboot", "five fields"),
        ("rate(2 hours)", "five fields"),
        ("*/120 * * * *", "from 1 to 60"),
        ("0 0 */45 * *", "from 1 to 31"),
        ("0 22-2/0 * * *", "from 1 to 24"),
        ("0 25-2 * * *", "bad hour"),
        ("0 0 15W * *", "bad day-of-month"),
        ("0 9 * * Mon, Fri", "bad month"),
        ("CRON_TZ=Europe/Paris 0 3 * * *", "bad second"),
        ("0 3 * * * /usr/bin/report", "bad day-of-week"),
        ("H/15 H(2-4) * * *", "bad minute"),
        ("Mon..Fri *-*-* 09:30:00", "five fields"),
    ],
)
def test_a_line_that_cannot_be_read_is_refused_with_the_cause_and_an_example(written, cause):
    with pytest.raises(InvalidInput, match=f"{cause}.*write one like"):
        standard_cron(written)
