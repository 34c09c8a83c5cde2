"""The webhooks example delivers each customer's events in order, although deliveries fail."""

import re
import shutil
import sys

from tests.support.project import REPOSITORY
from tests.support.waiting import wait_until


def test_each_customer_gets_every_event_once_and_in_order(project):
    shutil.copytree(REPOSITORY / "examples/webhooks", project.path, dirs_exist_ok=True)
    settings = project.config_file.read_text()
    project.config_file.write_text(f'database_url = "{project.database_url}"\n{settings}')
    receiver = project.spawn("receiver.py", 0, program=sys.executable)
    url = wait_until(lambda: receiver.stdout.strip())
    producer = project.spawn("add_events.py", url, program=sys.executable)
    assert producer.wait() == 0, producer.stderr

    project.start(env={"no_proxy": "127.0.0.1"})
    wait_until(lambda: project.queue.count(status="Complete") == 200)

    received = re.findall(r"customer (\d+) got event (\d)", receiver.stdout)
    for customer in map(str, range(1, 41)):
        assert [number for name, number in received if name == customer] == list("12345")
        starts = [
            task.last_processed for task in project.queue.list(category=f"customer:{customer}")
        ]
        assert (max(starts) - min(starts)).total_seconds() > 1.9  # Five, at two a second.
    assert any(task.number_of_trials > 1 for task in project.queue.list())
