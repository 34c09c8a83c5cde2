"""Add three orders' tasks. Each order is a category: its steps run in turn, beside the others'."""

from pathlib import Path

from queued import Queue

ORDERS = [
    {"order": 1001, "total": "24.90", "email": "first@example.com"},
    {"order": 1002, "total": "112.00", "email": "second@example.com"},
    {"order": 1003, "total": "8.50", "email": "third@example.com"},
]

queue = Queue.from_config(Path(__file__).with_name("queued.toml"))
for order in ORDERS:
    for model in ("shop.charge", "shop.label", "shop.notify"):
        queue.add(model, order, run_category=f"order:{order['order']}")
    print(f"Order {order['order']}: added charge, label and notify")
queue.close()
