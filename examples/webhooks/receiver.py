"""Stand in for the customers' servers, which are slow and sometimes fail: `receiver.py [PORT]`.

It prints its address, and then a line for each event that it accepts.
"""

import json
import os
import random
import sys
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ANSWERS = {HTTPStatus.OK: 85, HTTPStatus.SERVICE_UNAVAILABLE: 12, HTTPStatus.TOO_MANY_REQUESTS: 3}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        time.sleep(random.uniform(0.05, 0.4))
        [status] = random.choices(list(ANSWERS), list(ANSWERS.values()))
        if status == HTTPStatus.OK:
            # One write per line keeps the threads' lines apart.
            os.write(1, f"customer {event['customer']} got event {event['number']}\n".encode())
        self.send_response(status)
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            self.send_header("Retry-After", "1")
        self.end_headers()


class Server(ThreadingHTTPServer):
    request_queue_size = 256


port = int(sys.argv[1]) if len(sys.argv) > 1 else 8099
with Server(("127.0.0.1", port), Receiver) as server:
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
