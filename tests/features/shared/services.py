"""Shared services for these tests. This file is copied into each project."""

import asyncio
import contextlib
import contextvars
import functools
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time

from probes import FOLDER, note, pass_gate

from queued import Snooze, current_task, service

request_id = contextvars.ContextVar("request_id", default=None)


async def pass_gate_async(name="gate"):
    while not (FOLDER / f"{name}.open").exists():
        await asyncio.sleep(0.01)


def report(payload):
    task = current_task()
    logging.getLogger("shop").warning("about task %d", task.id)
    task.update_meta("seen", task.id)
    note("end")
    return {"id": task.id, "payload": payload, "request_id": request_id.get()}


@service("async", shared=True)
async def wait_async(payload):
    note("start", loop=id(asyncio.get_running_loop()))
    try:
        await (pass_gate_async(payload["gate"]) if "gate" in payload else asyncio.sleep(0.001))
    except asyncio.CancelledError:
        note("cancelled")
        raise
    return report(payload)


@service("sync", shared=True)
def wait_sync(payload):
    note("start", thread=threading.get_ident())
    if "gate" in payload:
        pass_gate(payload["gate"])
    return report(payload)


def traced(function):
    return functools.wraps(function)(lambda payload: function(payload))


service("wrapped", shared=True)(traced(wait_async))


@service("stubborn", shared=True)
async def ignore_cancel(payload):
    note("start")
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(60)


@service("blocker", shared=True)
async def block_loop(payload):
    note("start")

    async def call_api():
        pass_gate(payload["gate"])

    await asyncio.gather(call_api())


@service("crash", shared=True, backoff="1h")
def crash(payload):
    note("start")
    pass_gate("crash")
    os.kill(os.getpid(), signal.SIGKILL)


@service("exit.sync", shared=True, max_executions=1)
def exit_sync(payload):
    sys.exit(3)


@service("exit.async", shared=True, max_executions=1)
async def exit_async(payload):
    async def leave():
        sys.exit(3)

    await (asyncio.gather(leave()) if payload else leave())


@service("leak", shared=True)
def leak(payload, kept=[]):  # noqa: B006
    note("start")
    kept.append(b"x" * 150 * 2**20)


@service("counter", shared=True)
class Counter:
    built = 0

    def __init__(self):
        time.sleep(0.05)
        Counter.built += 1

    def execute(self, payload):
        return [os.getpid(), Counter.built]


@service("tree", shared=True)
class Tree:
    async def run(self, task):
        note("start")
        for model in ("async", "echo", "sync"):
            task.add_child(model)

    def child_tasks_completed(self, task):
        note("completed", counts=task.child_counts)

    async def cleanup(self, task):
        note("cleanup", children=[child.model for child in task.children()])


@contextlib.contextmanager
def sync_hook(task):
    request_id.set(task.id)
    try:
        yield
    finally:
        note("left", request_id=request_id.get())


@contextlib.asynccontextmanager
async def async_hook(task):
    with sync_hook(task):
        await asyncio.sleep(0)
        yield


def stop_hook():
    (FOLDER / f"stopped.{os.getpid()}").touch()


@service("snoozer", shared=True, max_executions=1)
async def snooze_once(payload):
    note("start")
    task = current_task()
    if not task.meta_data:
        task.update_meta("snoozed", True)
        raise Snooze(0.05)


@service("booking", shared=True, transactional=True)
def book(payload):
    note("start")
    return current_task().connection.exec_driver_sql("SELECT 7").scalar()


@service("forker", shared=True, max_executions=1)
def fork(payload):
    child = multiprocessing.get_context("fork").Process(target=current_task)
    child.start()
    child.join()
    if not (escaper := os.fork()):
        return None
    return [child.exitcode, os.waitpid(escaper, 0)[1]]


@service("forker.async", shared=True, max_executions=1)
async def fork_async(payload):
    return fork(payload)
