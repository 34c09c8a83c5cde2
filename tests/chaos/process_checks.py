"""Checks what tasks with checkpoints, sleeps and waits wrote to the journal."""

import json

from tests.chaos.workload import PROCESS_MODELS, PROCESS_STEPS, TIMED_OUT


def checkpoints_kept(timeline):
    """Once a step has given a value, it is not called again, and gives no other."""
    for task in _tasks(timeline):
        given = {}
        for step, event, value in timeline.process_events[task.plan["name"]]:
            if event == "called" and step in given:
                yield f"{task} called {step} again, although it had returned"
            if event == "got" and given.setdefault(step, value) != value:
                yield f"{task} got {given[step]} from {step}, and later {value}"
        expected = [given.get(step) for step in PROCESS_STEPS]
        if task.row.status == "Complete" and json.loads(task.row.result) != expected:
            yield f"{task} has the result {task.row.result}, and its steps gave {expected}"


def signals_received(timeline):
    """Each signal ends its wait, and no wait that began after it times out."""
    for task in _tasks(timeline):
        name = task.plan["name"]
        events = timeline.process_events[name]
        sent, began = ("signal", "sent", None), ("timed wait", "began", None)
        if sent in events and ("wait", "got", name) not in events:
            yield f"{task} never got its signal"
        has_timed_out = ("timed wait", "got", TIMED_OUT) in events
        if has_timed_out and sent in events[: events.index(began)]:
            yield f"{task} timed out, although its signal was sent before the wait began"


def _tasks(timeline):
    return [task for task in timeline.tasks.values() if task.row.model in PROCESS_MODELS]
