"""Add five events for each of 40 customers: `python add_events.py [URL]`."""

import sys
from pathlib import Path

from queued import Queue

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8099"
queue = Queue.from_config(Path(__file__).with_name("queued.toml"))
ids = queue.add_many(
    {
        "model": "webhook.deliver",
        "payload": {"url": url, "event": {"customer": customer, "number": number}},
        "run_category": f"customer:{customer}",
    }
    for number in range(1, 6)
    for customer in range(1, 41)
)
queue.close()
print(f"Added {len(ids)} deliveries")
