"""A partner is down while updates arrive, and the default settings deliver them all in order.

The waits are a thousandth of the defaults. With OUTAGE_SECONDS=600 it runs in real time instead,
with no settings at all: add `--timeout=0`.
"""

import json
import os
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.every_database


REAL_SECONDS = float(os.environ.get("OUTAGE_SECONDS", 0))
KEYS, VERSIONS = (100, 10) if REAL_SECONDS else (20, 4)
SERVICES = """
    import json, os, urllib.request
    from queued import service

    @service("stock.push")
    def push(payload):
        request = urllib.request.Request(os.environ["PARTNER"], json.dumps(payload).encode())
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
"""


class Partner(BaseHTTPRequestHandler):
    def do_POST(self):
        update = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_up = self.server.is_up(update["sku"])
        calls = self.server.delivered if is_up else self.server.refused
        calls[update["sku"]].append(update["version"])
        self.send_response(200 if is_up else 503)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def partner():
    with ThreadingHTTPServer(("127.0.0.1", 0), Partner) as server:
        server.delivered, server.refused = defaultdict(list), defaultdict(list)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_every_update_is_delivered_in_order_with_no_operator(project, partner):
    project.add_services(SERVICES)
    if REAL_SECONDS:
        project.configure(processor=None)
        back_at = time.monotonic() + REAL_SECONDS
        partner.is_up = lambda sku: time.monotonic() > back_at
    else:
        project.configure(defaults={"backoff": "10ms"})
        # Six trials fall into ten minutes.
        partner.is_up = lambda sku: len(partner.refused[sku]) >= 6
    project.start(env={"PARTNER": f"http://127.0.0.1:{partner.server_port}"})

    for version in range(VERSIONS):
        for sku in range(KEYS):
            project.queue.add(
                "stock.push", {"sku": sku, "version": version}, run_category=f"sku:{sku}"
            )
        time.sleep(REAL_SECONDS / VERSIONS)

    wait_until(
        lambda: project.queue.count(status="Complete") == KEYS * VERSIONS,
        timeout=60 + REAL_SECONDS,
        interval=0.2,
    )
    assert partner.delivered == {sku: list(range(VERSIONS)) for sku in range(KEYS)}
    assert all(len(partner.refused[sku]) >= 6 for sku in range(KEYS))
