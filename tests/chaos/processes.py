"""Runs the tasks that have checkpoints, sleeps and waits, and sends their signals.

A run that is suspended is no trial, so these tasks write events of their own to the journal.
"""

import asyncio
import contextlib
import os
import time
from collections import defaultdict

from queued import QueuedError, WaitTimeout
from tests.chaos import journal
from tests.chaos.workload import PROCESS_MODELS, PROCESS_STEPS, TIMED_OUT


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


def run(task):
    plan, results = task.payload, []
    for step in PROCESS_STEPS:
        if step.endswith("wait"):
            try:
                value = task.wait_for(*_begin_wait(plan, step))
            except WaitTimeout:
                value = TIMED_OUT
            task.sleep(f"after {step}", plan["call"])
        else:
            value = task.checkpoint(step, _call, plan, step)
        results.append(_got(task, step, value))
    return results


async def run_async(task):
    plan = task.payload

    async def take(step):
        if not step.endswith("wait"):
            return _got(task, step, await task.aio.checkpoint(step, _call, plan, step))
        try:
            return _got(task, step, await task.aio.wait_for(*_begin_wait(plan, step)))
        except WaitTimeout:
            return _got(task, step, TIMED_OUT)

    async with asyncio.TaskGroup() as group:
        together = [group.create_task(take(step)) for step in PROCESS_STEPS[:3]]
    await task.aio.sleep("pause", plan["call"])
    return [each.result() for each in together] + [await take(step) for step in PROCESS_STEPS[3:]]


def _call(plan, step):
    value = os.urandom(6).hex()
    journal.write("process", plan["name"], step, "called", value)
    time.sleep(plan["call"])
    return value


def _begin_wait(plan, step):
    journal.write("process", plan["name"], step, "began", None)
    return plan["name"], plan["patience"] if step == "timed wait" else None


def _got(task, step, value):
    journal.write("process", task.payload["name"], step, "got", value)
    if step == "third" and task.payload["raises"] and task.number_of_trials == 1:
        raise ValueError("fails between two checkpoints")
    return value
