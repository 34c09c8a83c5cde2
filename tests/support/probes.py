"""Services that every `Project` starts with. This file is copied into it and runs in workers.

They note what they do in the project's journal, a record that owes nothing to the database.
A project's own services can do the same with `from probes import note, pass_gate`.
"""

import json
import os
import time
from pathlib import Path

from queued import current_task, service

FOLDER = Path(__file__).parent


def note(event, **fields):
    """Append a line to the journal, in one write so that workers never interleave."""
    task = current_task()
    entry = {"event": event, "id": task.id, "trial": task.number_of_trials, "pid": os.getpid()}
    entry |= {"category": task.run_category, "at": time.time(), **fields}
    with (FOLDER / "journal.jsonl").open("ab", buffering=0) as journal:
        journal.write(json.dumps(entry).encode() + b"\n")


def pass_gate(name="gate"):
    """Block until the test calls `project.open_gate(name)`."""
    while not (FOLDER / f"{name}.open").exists():
        time.sleep(0.01)


@service("echo")
def echo(payload):
    """Return the payload."""
    note("start")
    note("end")
    return payload


@service("fail")
def fail(payload):
    """Raise ValueError(`message`) on the first `times` trials, by default on all."""
    note("start")
    if current_task().number_of_trials <= payload.get("times", float("inf")):
        raise ValueError(payload.get("message", "out of paper"))
    note("end")


@service("block")
def block(payload):
    """Run until the test opens the payload's `gate`."""
    note("start")
    pass_gate(payload.get("gate", "gate"))
    note("end")
