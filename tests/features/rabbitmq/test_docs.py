"""docs/rabbitmq.md, run as written."""

import json
import re
import sys

import pytest

from queued.config.settings import Consume, RabbitMQ
from tests.support import manual
from tests.support.project import REPOSITORY, Project
from tests.support.waiting import wait_until

PAGE = "rabbitmq.md"


def test_an_order_goes_through_the_examples(tmp_path, peer):
    with Project(tmp_path) as project:
        manual.save_files(project, PAGE)
        project.env["AMQP_URL"] = peer.url
        project.env["DATABASE_URL"] = project.env["QUEUED_DATABASE_URL"] = project.database_url
        subscriber = project.spawn("subscriber.py", program=sys.executable)
        wait_until(lambda: "listening" in subscriber.stdout)
        spy = peer.declare("spy")
        peer.channel.queue_bind(spy, "queued", "#")
        received = peer.read(spy)
        project.start().wait_for_log("reading the broker's queue")

        assert project.spawn("place_order.py", program=sys.executable).wait() == 0

        wait_until(lambda: "task.complete: task 1 (shop.label)" in subscriber.stdout)
    wait_until(lambda: len(received) == 3)
    assert [m.routing_key for m in received] == ["order.placed", "label.printed", "task.complete"]
    (shown,) = manual.blocks(PAGE, language="json")
    assert json.loads(shown.text) | {"time": None} == received[-1].body | {"time": None}


@pytest.mark.parametrize(
    ("table", "section"), [("[rabbitmq]", RabbitMQ), ("[[rabbitmq.consume]]", Consume)]
)
def test_the_tables_list_every_key(table, section):
    text = (REPOSITORY / "docs" / "configuration.md").read_text()
    rows = text.partition(f"### `{table}`")[2].partition("###")[0]

    assert re.findall(r"^\| `(\w+)`", rows, re.MULTILINE) == list(section.model_fields)
