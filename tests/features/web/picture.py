"""Takes docs/dashboard.png, of a real processor's queue with example data.

Run it with `make picture`.
"""

import math
import random
import tempfile
import time
from datetime import UTC, datetime, timedelta

from playwright.sync_api import sync_playwright

from tests.support.dashboard import sign_in_link, start_web
from tests.support.programs import require_program
from tests.support.project import REPOSITORY, Project
from tests.support.waiting import wait_until

PICTURE = REPOSITORY / "docs" / "dashboard.png"


def add_tasks(project):
    opens = datetime.now(UTC) + timedelta(hours=3)
    night = f"{opens:%H}:00-{opens + timedelta(hours=6):%H}:00"
    project.configure(
        processor={"shutdown_timeout": 0},
        categories={"order:*": {"on_error": "hold"}, "catalogue": {"windows": [night]}},
    )
    queue = project.queue
    queue.pause("accounting")

    def add(count, category, model="echo", **options):
        queue.add_many([{"model": model, "run_category": category, **options}] * count)

    for order in range(18004, 18424):
        add(7, f"order:{order}")
    add(1, "order:18423", "fail", max_executions=1)
    add(6, "order:18423")
    add(40, "accounting")
    add(1200, "catalogue")
    add(846, "mail")
    add(7, "mail", "fail", max_executions=1)
    add(12, "import")
    add(3, "import", "block")


def add_an_hour_of_activity(project):
    """Replace the counters behind the charts, which real work would take an hour to fill."""
    draw, now = random.Random(1), int(time.time() // 60)
    project.sql("DELETE FROM queue_activity")
    for age in range(60):
        completed = round(62 + 20 * math.sin(age / 7) + draw.gauss(0, 4))
        project.sql(
            "INSERT INTO queue_activity (minute, label, completed, failed, waits, duration, waited)"
            " VALUES (:minute, 'other', :completed, :failed, :completed, :completed, :waited)",
            minute=now - age,
            completed=completed,
            failed=draw.choices(range(4), [14, 2, 2, 1])[0],
            waited=completed**3 / 6000 * draw.uniform(0.7, 1.3),
        )


def main():
    with tempfile.TemporaryDirectory() as folder, Project(folder) as project:
        add_tasks(project)
        project.start()
        done = 420 * 7 + 846 + 12
        wait_until(
            lambda: sum(each.completed for each in project.queue.activity()) == done, timeout=90
        )
        add_an_hour_of_activity(project)
        server, _ = start_web(project)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=require_program("chromium"))
            page = browser.new_page(viewport={"width": 1280, "height": 1000})
            page.goto(sign_in_link(server))
            page.screenshot(path=PICTURE)


if __name__ == "__main__":
    main()
