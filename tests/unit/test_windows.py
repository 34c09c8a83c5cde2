from datetime import datetime

import pytest

from queued.errors import InvalidInput
from queued.parsing.windows import next_opening, parse_window


def epoch(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("text", "days"),
    [
        ("09:00-17:00", {0, 1, 2, 3, 4, 5, 6}),
        ("Mon-Wed 09:00-17:00", {0, 1, 2}),
        ("Sat-Mon 09:00-17:00", {5, 6, 0}),
        ("tuesday, THU 9:00 - 17:00", {1, 3}),
    ],
)
def test_days_are_listed_or_given_as_a_range(text, days):
    assert parse_window(text) == (days, 9 * 60, 17 * 60)


@pytest.mark.parametrize(
    "text",
    [
        *("", "M 09:00-17:00", "09:00-09:00", "24:00-01:00", "09:00-24:01", "9-17", "Mon-Fri 9-5"),
        *("9:00-11pm", "13pm-2pm", "123:00-17:00", "1-5 09:00-17:00", "not Mon 09:00-17:00"),
        *("Mon 09:00-12:00, 13:00-17:00", "09:00-17:00 Europe/Paris", "Fri 22:00-Mon 06:00"),
        *("09:00:00-17:00:00", "22:00-06:00 Sat", "daily 10pm-midnight", "24/7"),
    ],
)
def test_other_text_is_refused(text):
    with pytest.raises(InvalidInput, match="is not a window"):
        parse_window(text)


# 2 January 2026 is a Friday.
@pytest.mark.parametrize(
    ("now", "opening"),
    [
        ("2026-01-02 21:59Z", "2026-01-02 22:00Z"),
        ("2026-01-02 22:00Z", "2026-01-02 22:00Z"),
        ("2026-01-03 05:59Z", "2026-01-03 05:59Z"),
        ("2026-01-03 06:00Z", "2026-01-09 22:00Z"),
        ("2026-01-02 03:00Z", "2026-01-02 22:00Z"),
    ],
)
def test_a_window_across_midnight_belongs_to_the_day_on_which_it_opens(now, opening):
    assert next_opening(["Fri 22:00-06:00"], "UTC", epoch(now)) == epoch(opening)


def test_the_earliest_of_several_windows_opens_next():
    windows = ["Mon 08:00-09:00", "Sun 10:00-11:00"]

    assert next_opening(windows, "UTC", epoch("2026-01-02 12:00Z")) == epoch("2026-01-04 10:00Z")


def test_a_window_keeps_its_local_hours_when_summer_time_begins():
    evening_before = epoch("2026-03-28 20:00+01:00")

    opening = next_opening(["09:00-17:00"], "Europe/Paris", evening_before)

    assert opening == epoch("2026-03-29 09:00+02:00")


@pytest.mark.parametrize(
    ("written", "standard"),
    [
        ("Mon\u2013Fri 09:00\u201317:00", "Mon-Fri 09:00-17:00"),
        ("Mo-Fr 0900-1700", "Mon-Fri 09:00-17:00"),
        ("weekdays 9am to 5:30pm", "Mon-Fri 09:00-17:30"),
        ("Weekdays 12 AM - 12:30 PM", "Mon-Fri 00:00-12:30"),
        ("daily 10pm-12am", "22:00-24:00"),
        ("11am-11:15pm", "11:00-23:15"),
        ("Monday,Thur 09:00-17:30", "Mon,Thu 09:00-17:30"),
        ("weekends", "Sat,Sun 00:00-24:00"),
        ("Mon", "Mon 00:00-24:00"),
    ],
)
def test_another_spelling_means_the_same(written, standard):
    assert parse_window(written) == parse_window(standard)
