"""Add two updates for each of 250 products. One of them has a count that will be refused."""

from pathlib import Path

from queued import Queue

updates = [{"sku": f"A{n}", "count": count} for count in (5, 4) for n in range(250)]
updates[7]["count"] = -1
with Queue.from_config(Path(__file__).with_name("queued.toml")) as queue:
    ids = queue.add_many(
        {"model": "stock.push", "payload": update, "run_category": f"sku:{update['sku']}"}
        for update in updates
    )
print(f"Added {len(ids)} updates")
