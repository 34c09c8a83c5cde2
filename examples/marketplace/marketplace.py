"""Stand in for a marketplace that takes stock in bulk, within a quota: `marketplace.py [PORT]`.

It prints its address, and then a line for each call that it accepts.
"""

import json
import sys
import time
from collections import deque
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer

CALLS_PER_SECOND = 3
recent_calls: deque[float] = deque(maxlen=CALLS_PER_SECOND)


class Marketplace(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        rows = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if len(recent_calls) == CALLS_PER_SECOND and time.monotonic() - recent_calls[0] < 1:
            self.send_response(HTTPStatus.TOO_MANY_REQUESTS)
            self.send_header("Retry-After", "1")
            self.end_headers()
            return
        recent_calls.append(time.monotonic())
        problems = [None if row["count"] >= 0 else "the count is negative" for row in rows]
        print(f"took {problems.count(None)} of {len(rows)} rows", flush=True)
        self.send_response(HTTPStatus.OK)
        self.end_headers()
        self.wfile.write(json.dumps(problems).encode())


port = int(sys.argv[1]) if len(sys.argv) > 1 else 8097
with HTTPServer(("127.0.0.1", port), Marketplace) as server:
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
