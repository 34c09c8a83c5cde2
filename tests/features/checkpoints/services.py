"""Services for these tests. This file is copied into each project.

The script services do what the payload's `steps` list, once for each kind of worker and function.
"""

import asyncio
import contextlib
import dataclasses
import datetime
import decimal
import sys
import threading
import time

from probes import FOLDER, note, pass_gate

from queued import WaitTimeout, current_task, service


def call(name, value=None, gate=None):
    note("call", name=name)
    if gate:
        pass_gate(gate)
    return [name, current_task().number_of_trials] if value is None else value


async def call_async(*arguments):
    return await asyncio.to_thread(call, *arguments)


def other_step(action, *arguments):
    if action == "fail" and current_task().number_of_trials <= arguments[0]:
        raise ValueError("out of paper")
    if action == "gate":
        note("gate", name=arguments[0])
        pass_gate(arguments[0])


def script(payload):
    task, results = current_task(), []
    note("start")
    for action, *arguments in payload["steps"]:
        try:
            if action == "call":
                results.append(task.checkpoint(arguments[0], call, *arguments))
                note("returned", name=arguments[0])
            elif action == "sleep":
                task.sleep(*arguments)
            elif action == "wait on" and results[-1] == "timed out":
                results.append(task.wait_for(*arguments))
            elif action == "wait":
                try:
                    results.append(task.wait_for(*arguments))
                finally:
                    if payload.get("linger"):
                        other_step("gate", payload["linger"])
            elif action == "child":
                task.add_child("echo")
        except WaitTimeout:
            results.append("timed out")
        except Exception:
            results.append("caught")
        other_step(action, *arguments)
    return results


async def script_async(payload):
    task, results = current_task(), []
    note("start")
    for action, *arguments in payload["steps"]:
        try:
            if action == "call":
                results.append(await task.aio.checkpoint(arguments[0], call_async, *arguments))
                note("returned", name=arguments[0])
            elif action == "sleep":
                await task.aio.sleep(*arguments)
            elif action == "wait" or (action == "wait on" and results[-1] == "timed out"):
                results.append(await task.aio.wait_for(*arguments))
            elif action == "child":
                task.add_child("echo")
        except WaitTimeout:
            results.append("timed out")
        except Exception:
            results.append("caught")
        await asyncio.to_thread(other_step, action, *arguments)
    return results


@service("sync")
def ordinary_sync(payload):
    return script(payload)


@service("async")
async def ordinary_async(payload):
    return await script_async(payload)


@service("shared.sync", shared=True)
def shared_sync(payload):
    return script(payload)


@service("shared.async", shared=True)
async def shared_async(payload):
    return await script_async(payload)


@service("deployed")
def deployed():
    """Follows a script that the test can change, as a deployment changes code."""
    return script({"steps": [line.split() for line in (FOLDER / "steps").read_text().splitlines()]})


async def side_by_side(payload):
    task = current_task()
    together = threading.Barrier(3, timeout=20)

    def meet(name):
        together.wait()
        return call(name, name)

    async def branch(name):
        await task.aio.checkpoint(name, meet, name)
        return await task.aio.checkpoint(f"{name} again", call_async, f"{name} again", name)

    work = [*map(task.aio.wait_for, payload["signals"]), *map(branch, "abc")]
    if payload.get("group"):
        async with asyncio.TaskGroup() as group:
            futures = [group.create_task(each) for each in work]
        return [future.result() for future in futures]
    return await asyncio.gather(*work)


@service("side_by_side")
async def ordinary_side_by_side(payload):
    return await side_by_side(payload)


@service("shared.side_by_side", shared=True)
async def shared_side_by_side(payload):
    return await side_by_side(payload)


@service("many_at_once", shared=True)
async def many_at_once():
    aio = current_task().aio
    return await asyncio.gather(*(aio.checkpoint(f"{n}", asyncio.sleep, 0, n) for n in range(200)))


@dataclasses.dataclass
class Charge:
    amount: decimal.Decimal
    at: datetime.date


def charge() -> "Charge":
    return Charge(decimal.Decimal("19.90"), datetime.date(2026, 1, 31))


@service("typed")
def typed():
    task = current_task()
    note(
        "seen", values=repr([task.checkpoint("a", charge), task.checkpoint("b", lambda: {1: (2,)})])
    )
    task.sleep("pause", 0.05)


@service("hooked")
class Hooked:
    def run(self, task):
        task.checkpoint("step", call, "run", "run")
        task.add_child("echo")

    def child_tasks_completed(self, task):
        value = task.checkpoint("step", call, "hook", "hook")
        task.sleep("pause", 0.05)
        return value


@service("swallows", shared=True)
def swallows():
    with contextlib.suppress(BaseException):
        current_task().sleep("pause", "1h")
    return "wrong"


@service("in_transaction", transactional=True)
def in_transaction():
    current_task().checkpoint("a", time.time)


@service("modules")
def modules():
    return [name for name in sys.modules if "checkpoints" in name]


@service("calls")
def calls(payload):
    return current_task().call("echo", "echo", payload)


@service("slow_call", shared=True)
async def slow_call():
    def call():
        note("began")
        time.sleep(2 if current_task().number_of_trials == 1 else 0)
        note("ended")

    await current_task().aio.checkpoint("call", call)
