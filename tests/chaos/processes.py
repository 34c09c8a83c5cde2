"""Runs the tasks that have checkpoints, sleeps and waits.

A run that is suspended is no trial, so these tasks write events of their own to the journal.
"""

import asyncio
import os
import time

from queued import WaitTimeout
from tests.chaos import journal
from tests.chaos.workload import PROCESS_STEPS, TIMED_OUT


def run(task):
    plan, results = task.payload, []
    for step in PROCESS_STEPS:
        if step.endswith("wait"):
            try:
                value = _received(results) or task.wait_for(*_begin_wait(plan, step))
            except WaitTimeout:
                value = TIMED_OUT
            task.sleep(f"after {step}", plan["call"])
        else:
            value = task.checkpoint(step, _call, plan, step)
        results.append(_got(task, step, value))
    return results


async def run_async(task):
    plan = task.payload

    async def take(step, earlier=()):
        if not step.endswith("wait"):
            return _got(task, step, await task.aio.checkpoint(step, _call, plan, step))
        try:
            value = _received(earlier) or await task.aio.wait_for(*_begin_wait(plan, step))
            return _got(task, step, value)
        except WaitTimeout:
            return _got(task, step, TIMED_OUT)

    async with asyncio.TaskGroup() as group:
        together = [group.create_task(take(step)) for step in PROCESS_STEPS[:3]]
    await task.aio.sleep("pause", plan["call"])
    results = [each.result() for each in together]
    return results + [await take(step, results) for step in PROCESS_STEPS[3:]]


def _received(results):
    """The signal's value, if the timed wait has got it. A second wait for it would be refused."""
    return results[2] if results[2:] and results[2] != TIMED_OUT else None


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
