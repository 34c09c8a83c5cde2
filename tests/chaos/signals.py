"""Sends the signals that the tasks of processes.py wait for."""

import contextlib
import time
from collections import defaultdict

from queued import QueuedError
from tests.chaos import journal
from tests.chaos.workload import PROCESS_MODELS


class Sender:
    """Sends a producer's signals when they are due, through the client or as plain SQL."""

    def __init__(self, queue):
        self._queue = queue
        self._due = defaultdict(list)

    def before_add(self, number, batch):
        for plan in (task["payload"] for task in batch if task["model"] in PROCESS_MODELS):
            self._due[number + 1 + plan["signal"]["after"]].append(plan)
        for plan in self._due.pop(number, ()):
            self._send(plan)

    def finish(self):
        for number in sorted(self._due):
            self.before_add(number, [])

    def _send(self, plan):
        name, as_sql = plan["name"], plan["signal"]["sql"]
        while True:
            with contextlib.suppress(QueuedError):
                if as_sql:
                    as_sql = False  # If its reply is lost, another INSERT would be refused.
                    with self._queue._database.transaction() as session:
                        row = f"""('{name}', '"{name}"')"""
                        session.script(f"INSERT INTO queue_signals (name, value) VALUES {row}")
                else:
                    self._queue.signal(name, name)
                return journal.write("process", name, "signal", "sent", None)
            time.sleep(0.2)
