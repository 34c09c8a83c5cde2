from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from queued.domain.new_task import new_task
from queued.domain.rate import parse_rate
from queued.errors import InvalidInput
from queued.parsing.times import parse_duration, parse_instant, parse_past

NOW = datetime(2026, 7, 1, tzinfo=UTC)
DAY = 86400


def age(text):
    return NOW - parse_past(text, NOW)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("1e3", 1000),
        ("6m", 360),
        ("6 MIN", 360),
        ("1H30M", 5400),
        ("5M30S", 330),
        ("1:30:00", 5400),
        (".5h", 1800),
        ("250ms", 0.25),
        ("1mo15d", 45 * DAY),
        ("1yr10d", 375 * DAY),
        ("6 mos.", 180 * DAY),
    ],
)
def test_a_duration_with_one_meaning_is_read(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("read", [parse_duration, age, lambda text: parse_rate(f"5/{text}")])
@pytest.mark.parametrize("text", ["6M", "6 M", "1y6m", "1d6M", "12:00", "1:30"])
def test_a_duration_with_two_meanings_is_refused(read, text):
    with pytest.raises(InvalidInput, match="two ways"):
        read(text)


@pytest.mark.parametrize("text", ["1.2.3s", ".s", "1,5h", "1h30", "PT5M", "|5m", "nan", "-1s"])
def test_a_malformed_duration_is_refused(text):
    with pytest.raises(InvalidInput, match="not a duration"):
        parse_duration(text)


@pytest.mark.parametrize("text", ["30", "30.0", "+30", "30 ago", "1e3", "2026.01", "12:00:00"])
def test_an_age_needs_a_unit(text):
    with pytest.raises(InvalidInput, match="an age such as"):
        age(text)


@pytest.mark.parametrize(
    "text", ["2027-01-31 +01:00", "2027-01-31-05:00", "31 Jan 2027 -0500", "2027-01-31 9:00 UTC+2"]
)
def test_an_offset_that_would_be_misread_is_refused(text):
    with pytest.raises(InvalidInput, match="write a date such as"):
        parse_instant(text, UTC)


def test_ages_and_dates_are_read():
    assert age("6 Months Ago") == timedelta(days=181)
    assert age("2026-06-30 12:00") == age("30 Jun 2026 12 PM") == age("12h")
    assert age("0") == timedelta(0)


@pytest.mark.parametrize("option", ["run_at", "deadline"])
@pytest.mark.parametrize(
    "instant",
    [
        datetime(1970, 1, 1, tzinfo=ZoneInfo("Europe/Paris")),
        "9998-12-31T23:00-05:00",
        "9998-12-31T23:59:59.9999Z",
    ],
)
def test_an_instant_that_the_tables_refuse_is_refused_when_it_is_added(option, instant):
    with pytest.raises(InvalidInput, match=f"{option}: .* outside the years"):
        new_task({"model": "a", option: instant})
