"""Schedules and windows go by TIME_ZONE, unless they name a zone or were stored with one."""

import json
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

pytestmark = pytest.mark.every_database


TOKYO = "Asia/Tokyo"
AT_START_UP = """if True:
    from queued.django import queue

    queue.schedule("old", "0 3 * * *", "count", {"n": 2})
    queue.schedule("changed", "0 4 * * *", "count")
    queue.schedule("moved", "0 3 * * *", "count", timezone="Europe/Paris")
    queue.schedule("new", "0 3 * * *", "count")
"""


def schedules(site):
    listed = json.loads(site.manage("queue", "schedules", "--json"))
    return {each["name"]: each["timezone"] for each in listed}


def test_a_new_schedule_takes_the_projects_zone_and_a_stored_one_keeps_its_own(site):
    entry = {"cron": "0 3 * * *", "model": "count"}
    configured = {"plain": entry, "zoned": entry | {"timezone": "UTC"}}
    site.override(TIME_ZONE=TOKYO, QUEUED={"schedules": configured})
    site.manage("migrate")
    for name in "old", "changed", "moved":
        site.queue.schedule(name, "0 3 * * *", "count")
    (before,) = site.queue.schedules(search="old")

    site.manage("shell", "-c", AT_START_UP)
    site.manage("queue", "schedule", "typed", "0 3 * * *", "count", "--no-check")

    assert schedules(site) == {
        **dict.fromkeys(("plain", "new", "typed"), TOKYO),
        **dict.fromkeys(("zoned", "old", "changed"), "UTC"),
        "moved": "Europe/Paris",
    }
    stored = {each.name: each for each in site.queue.schedules()}
    assert (stored["old"].upcoming[0], stored["old"].payload) == (before.upcoming[0], {"n": 2})
    assert (stored["changed"].upcoming[0].hour, stored["new"].upcoming[0].hour) == (4, 3)


@pytest.mark.any_database
def test_a_window_is_in_the_projects_zone_unless_it_names_another(site):
    now = datetime.now(ZoneInfo(TOKYO))
    window = {"windows": [f"{now - timedelta(hours=1):%H:%M}-{now + timedelta(hours=1):%H:%M}"]}
    categories = {"local": window, "abroad": window | {"timezone": "UTC"}}
    site.override(TIME_ZONE=TOKYO, QUEUED={"categories": categories})
    site.manage("migrate")
    ids = [site.queue.add("count", run_category=name) for name in categories]

    site.manage("queue", "processor", "--stop-when-empty")

    assert [site.queue.get(each).status for each in ids] == ["Complete", "Pending"]
