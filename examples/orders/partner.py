"""Stand in for a shop's warehouse, bank and carriers, which sometimes fail: `partner.py [PORT]`.

It prints its address, and then a line for each request that has an effect.
"""

import json
import random
import sys
from decimal import Decimal
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer

CREDIT = Decimal(1000)
PRICES = {"post": "4.90", "courier": "7.50"}
seen_keys: set[str] = set()


def answer(action: str, request: dict, key: str) -> tuple[HTTPStatus, object]:
    if random.random() < 0.2:
        return HTTPStatus.SERVICE_UNAVAILABLE, None
    if action == "quote":
        return HTTPStatus.OK, PRICES[request["carrier"]]
    if action == "charge" and Decimal(request["amount"]) > CREDIT:
        return HTTPStatus.PAYMENT_REQUIRED, None
    if key not in seen_keys:
        seen_keys.add(key)
        print(f"{action} order {request['order']}", flush=True)
    return HTTPStatus.OK, f"{action}-{request['order']}"


class Partner(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, value = answer(self.path.strip("/"), request, self.headers["Idempotency-Key"])
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


port = int(sys.argv[1]) if len(sys.argv) > 1 else 8098
with HTTPServer(("127.0.0.1", port), Partner) as server:
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
