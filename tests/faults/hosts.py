"""Processors that stand for separate hosts, and what tests do to them."""

import contextlib
import signal
import sqlite3

import psutil

from tests.support.processes import is_alive
from tests.support.waiting import wait_until

# Short enough to wait for, and long enough for a busy machine to renew.
SHORT_LEASE = 2


def start(project, name, *args, lease=None, through=None):
    """`through` is a proxy or a pooler on the way to the database."""
    options = ["--database-url", through.url] if through else []
    env = {"LEASE": f"{lease}s"} if lease else {}
    processor = project.spawn(*options, "processor", "--name", name, *args, env=env)
    processor.wait_for_log("processor started")
    return processor


def live_processors(project):
    return sorted(each["name"] for each in project.report("status")["processors"] if each["alive"])


def wait_for_end(pid):
    wait_until(lambda: not is_alive(pid), f"process {pid} to end")


def freeze(project, processor):
    """SIGSTOP, but never while it has SQLite's write lock, which nobody could then get."""
    is_sqlite = project.database_url.startswith("sqlite")
    with write_lock(project) if is_sqlite else contextlib.nullcontext():
        processor.signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(processor.pid).status() == psutil.STATUS_STOPPED)


@contextlib.contextmanager
def write_lock(project):
    """Hold SQLite's one write lock, as a forgotten shell does."""
    path = project.database_url.removeprefix("sqlite:///")
    with contextlib.closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def failed_starts(project, task_id):
    return [(trial.trial, trial.error_type) for trial in project.queue.history(task_id)]


def assert_quiet(processor):
    """It is still up, and has said what happened in a few lines."""
    assert processor.running
    assert "Traceback" not in processor.stderr
    lines = [line for line in processor.logs() if not line["event"].startswith("task ")]
    assert len(lines) <= 10, lines
