from datetime import UTC, datetime

import pytest

from queued.reports.timings import Activity
from queued.web.pages import PERIODS, charts
from tests.support.dashboard import Visitor


def test_an_empty_queue_says_what_to_do(visitor):
    assert "queue add" in visitor.open("/").text("#categories")
    assert "queue processor" in visitor.text("#processors")
    assert visitor.text(".charts").count("Nothing in this period") == 3
    assert "queue add" in visitor.open("/tasks").text()
    assert "No task is in Error" in visitor.open("/errors").text()
    assert "[schedules.NAME]" in visitor.open("/schedules").text()


def test_many_categories_share_a_line_that_can_be_opened(queue, visitor):
    queue.add_many({"model": "echo", "run_category": f"order:{n}"} for n in range(300))
    queue.add("echo", run_category="mail")

    lines = visitor.open("/").rows("#categories")
    assert [(line[0], line[2]) for line in lines] == [
        ("mail", "1"),
        ("order:* 300 categories", "300"),
    ]
    assert visitor.texts(".tile")[0] == "Pending 301"
    assert visitor.click("300 categories").texts(".tile")[0] == "Pending 300"
    assert visitor.open("/?category=order:7").rows("#categories")[0][:3] == ["order:7", "Open", "1"]


@pytest.mark.any_database
def test_the_line_of_the_rest_has_no_button_that_would_pause_everything(queue, visitor):
    queue.add_many({"model": "echo", "run_category": f"{n}"} for n in range(300))
    queue.add("echo", run_category="mail")

    lines = {line[0]: line[-1] for line in visitor.open("/").rows("#categories")}

    assert lines == {"Others 300 categories": "", "mail": "Pause mail"}


@pytest.mark.any_database
def test_a_closed_window_and_the_schedules_come_from_the_configuration(project, make_app):
    hour = (datetime.now(UTC).hour + 12) % 24
    project.configure(
        categories={"night": {"windows": [f"Mon-Sun {hour:02}:00-{hour:02}:30"]}},
        schedules={"report": {"cron": "0 3 * * *", "model": "echo", "timezone": "Europe/Paris"}},
    )
    project.queue.add("echo", run_category="night")
    visitor = Visitor(make_app(project.queue))

    assert visitor.open("/").rows("#categories")[0][1].startswith("Window opens 1")
    [schedule] = visitor.open("/schedules").rows()
    assert schedule[:4] == ["report Configured", "0 3 * * * Europe/Paris", "echo", "default"]
    assert schedule[4].endswith("from now")


def test_charts_scale_to_their_peak_and_weigh_waits_by_their_number():
    now = datetime.now(UTC)
    series = [
        Activity(now, completed=5000, failed=0, duration=9, waited=9, waits=9),
        Activity(now, completed=0, failed=0, duration=0, waited=0, waits=0),
        Activity(now, completed=1, failed=0, duration=9, waited=11, waits=1),
    ]

    throughput, failures, wait = charts(series, PERIODS["hour"])

    assert (throughput.headline, throughput.peak) == ("5,001", "5,000 a minute")
    assert [bar.height for bar in throughput.bars] == [100, 0, 2]
    assert (failures.headline, failures.peak) == ("0", "")
    assert (wait.headline, wait.peak) == ("2.0 s", "11 s")
