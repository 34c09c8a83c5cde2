"""Services that do what their payload says, and write each start and end to the journal."""

import asyncio
import contextlib
import os
import sys
import threading
import time
from collections import defaultdict

from queued import QueuedError, current_task, service
from tests.chaos import journal, processes

# Process ids are used again in a long run, so a worker's number also has the second of its start.
_WORKER = int(f"{time.monotonic():.0f}{os.getpid():07}")
_PROCESSOR = os.getppid()
BEAT = 0.02
_waiting_threads = defaultdict(list)


def _is_shared_worker():
    return "queued.worker.shared" in sys.modules


def _tell_commands_where_they_run(event, arguments):
    """Add to a command's environment what command.sh writes in the journal."""
    if event == "subprocess.Popen" and (environment := arguments[-1]):
        environment["CHAOS_WORKER"] = str(_WORKER)
        environment["CHAOS_PROCESSOR"] = str(_PROCESSOR)
        environment["CHAOS_SHARED"] = str(_is_shared_worker()).lower()


sys.addaudithook(_tell_commands_where_they_run)


def _threads_before(task):
    """The leftover threads whose task has certainly ended by the time that this one starts."""
    return _waiting_threads[task.run_category if _is_shared_worker() else None]


@contextlib.contextmanager
def witnessed(task):
    start = task.id, task.step, task.number_of_trials, _WORKER
    journal.write("start", *start, _PROCESSOR, _is_shared_worker())
    if task.run_category.startswith("metered:"):
        journal.write("metered", task.run_category, time.time())
    try:
        yield start
    except (Exception, asyncio.CancelledError):
        journal.write("raise", *start)
        raise
    journal.write("unstorable" if _is_unstorable(task) else "return", *start)


def _is_unstorable(task):
    """Whether this start returns a result that the run's trigger refuses."""
    return task.step == "run" and task.number_of_trials <= task.payload.get("unstorable", 0)


def _meddle(kind, task):
    """Write to the current task from where that must be refused, and record what happened."""
    try:
        current_task().update_meta("stray", "x" * 150_000)
    except QueuedError:
        journal.write("stray", task.id, kind, "refused")
    else:
        journal.write("stray", task.id, kind, "accepted")


def _fork(task):
    """Fork a child that meddles and exits, and one that falls out of the service."""
    if not (meddler := os.fork()):
        _meddle("fork", task)
        os._exit(0)
    if not (escaper := os.fork()):
        raise SystemExit
    os.waitpid(meddler, 0)
    os.waitpid(escaper, 0)


def _leave_thread(task):
    """Leave a thread that meddles once the worker has started another task."""
    next_start = threading.Event()
    _threads_before(task).append(next_start)
    threading.Thread(
        target=lambda: next_start.wait() and _meddle("thread", task), daemon=True
    ).start()


def begin(task):
    """Do what the payload asks for first, and return until when the task is to wait."""
    plan = task.payload
    if not (_is_shared_worker() and task.run_category == "wide"):
        while waiting := _threads_before(task):
            waiting.pop().set()
        if plan.get("leaves_thread"):
            _leave_thread(task)
    if plan.get("forks"):
        _fork(task)
    hangs = task.number_of_trials <= plan.get("hangs", 0)
    return time.monotonic() + (3600 if hangs else plan.get("seconds", 0))


def finish(task):
    plan, trial = task.payload, task.number_of_trials
    if trial <= plan.get("exits", 0):
        os._exit(1)
    if trial <= plan.get("raises", 0):
        raise ValueError(f"{plan['name']} fails".ljust(plan.get("error_size", 0), "."))
    return "unstorable" if _is_unstorable(task) else trial


def act(task, start):
    until = begin(task)
    while time.monotonic() < until:
        time.sleep(BEAT)
        # A start that is killed has no end, so it shows that it is still alive.
        journal.write("beat", *start)
    return finish(task)


@service("plain")
def plain(payload):
    task = current_task()
    with witnessed(task) as start:
        return act(task, start)


@service("ledger", transactional=True)
def ledger(payload):
    task = current_task()
    with witnessed(task) as start:
        entry = f"INSERT INTO ledger VALUES ({task.id}, {task.number_of_trials})"
        task.connection.exec_driver_sql(entry)
        return act(task, start)


@service("parent")
class Parent:
    def run(self, task):
        with witnessed(task) as start:
            for child in task.payload["children"]:
                task.add_child(**child)
            return act(task, start)

    def child_tasks_completed(self, task):
        with witnessed(task):
            pass

    def cleanup(self, task):
        with witnessed(task):
            pass


@service("awaiting", shared=True)
async def awaiting(payload):
    task = current_task()
    with witnessed(task) as start:
        if payload.get("blocks_loop"):
            return act(task, start)
        until = begin(task)
        while time.monotonic() < until:
            await asyncio.sleep(BEAT)
            journal.write("beat", *start)
        return finish(task)


@service("process")
def process():
    return processes.run(current_task())


@service("process.thread", shared=True)
def process_on_thread():
    return processes.run(current_task())


@service("process.async", shared=True)
async def process_on_loop():
    return await processes.run_async(current_task())


@service("debounced")
def debounced(payload):
    time.sleep(0.03)
    journal.write("debounce", "ran", payload["key"], payload["version"], current_task().id)


@service("tick")
def tick(payload):
    pass
