"""docs/services.md is one project, run here by one processor."""

import gzip
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.manual import blocks, save_files
from tests.support.processes import json_lines
from tests.support.waiting import wait_until

pytestmark = pytest.mark.any_database

PAGE = "services.md"


@pytest.fixture
def sentry(project):
    """The events that the real client sends to a stand-in for the server."""
    events = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            envelope = gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
            events.extend(item for item in json_lines(envelope.decode()) if "exception" in item)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        project.env |= {"SENTRY_DSN": f"http://key@127.0.0.1:{server.server_port}/1"}
        project.env |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
        yield events
        server.shutdown()


def test_every_example_does_what_the_page_says(project, queue, sentry):
    save_files(project, PAGE)
    command = blocks("commands.md", language="toml")[0].text
    project.write("queued.toml", project.config_file.read_text() + command)
    project.env["QUEUED_DATABASE_URL"] = project.database_url
    project.sql("CREATE TABLE accounts AS SELECT 1 AS id, 10 AS balance")
    ping = queue.add("shop.ping")
    label = queue.add("shop.label", {"order": 7})
    snoozed = queue.add("shop.refund", {"state": "settling"})
    unpaid = queue.add("shop.refund", {"state": "unpaid"})
    notice = queue.add("shop.notify", {"order": "7", "total": "24.9"})
    misfit = queue.add("shop.notify", {"order": 7})
    restock = queue.add("shop.restock", {"skus": ["a", "b"]})
    queue.add("shop.credit", {"account": 1, "amount": 5})
    size = queue.add("shop.size")

    processor = project.start("--workers", 1)

    assert queue.wait(size, timeout=60) == len("{}\n")
    results = [queue.get(task_id).result for task_id in (ping, label, notice)]
    assert results == ["pong", "courier/7.pdf", "order 7: 24.90"]
    assert (queue.get(snoozed).status, queue.get(snoozed).number_of_trials) == ("Pending", 0)
    assert queue.get(unpaid).final and queue.get(misfit).final
    assert queue.get(misfit).error == blocks(PAGE, language="text")[0].text.strip()
    assert processor.logs("restocked b", id=restock)
    assert project.sql("SELECT balance FROM accounts") == [(15,)]
    wait_until(lambda: len(sentry) >= 2, "the failures to reach Sentry")
    assert [event["tags"]["task"] for event in sentry] == [str(unpaid), str(misfit)]
