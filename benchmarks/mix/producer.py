"""Adds the mix until it is stopped: `python -m benchmarks.mix.producer URL RATE`."""

import itertools
import random
import sys
import time

from queued import Queue

# With the tree's three children, and two debounced adds that make one task, these are 22 tasks.
ADDS = [
    *["quick"] * 8,
    *["shared"] * 4,
    *["retried", "limited", "debounced"] * 2,
    "tree",
    "workflow",
]
TASKS = len(ADDS) + 2
LASTING_CATEGORIES = 40


def produce(queue: Queue, rate: float) -> None:
    """Add `rate` tasks a second, half in a category of their own, each with its own commit."""
    choices, due = random.Random(0), time.monotonic()
    for turn in itertools.count():
        for place, kind in enumerate(choices.sample(ADDS, len(ADDS))):
            number = turn * len(ADDS) + place
            lasting = f"shop-{choices.randrange(LASTING_CATEGORIES)}"
            options = {"run_category": choices.choice([f"order:{number}", lasting])}
            if kind == "debounced":
                kind, options = "quick", options | {"unique_key": f"sku:{turn}", "debounce": "1s"}
            due += choices.expovariate(rate * len(ADDS) / TASKS)
            time.sleep(max(0, due - time.monotonic()))
            queue.add(f"mix.{kind}", {"n": number}, **options)


if __name__ == "__main__":
    produce(Queue(sys.argv[1]), float(sys.argv[2]))
