"""Checks the sagas and the chunked tasks of workflows.py."""

import json
from collections import Counter, defaultdict

_STEPS, _CHILDREN = 3, 5


def calls_made_once(timeline):
    """Each call has one child, and a saga that succeeded got all their results."""
    for saga, steps, _ in _sagas(timeline):
        numbers = [_step(row) for row in steps]
        if numbers != list(range(len(numbers))):
            yield f"saga {saga.id} added the steps {numbers}"
        if saga.status == "Complete" and json.loads(saga.result) != list(range(_CHILDREN)):
            yield f"saga {saga.id} returned {saga.result}"
        if saga.status == "Error" and json.loads(saga.payload)["fails_at"] is None:
            yield f"saga {saga.id} failed with {saga.error_type}"


def undos_reversed(timeline):
    """After a failure or a cancel, and only then, each undo runs: after the steps, last first."""
    for saga, steps, undos in _sagas(timeline):
        events = timeline.saga_events[saga.id]
        ran = [step for kind, step in events if kind == "undo"]
        added = sorted(map(_step, undos))
        if saga.status == "Complete":
            if added or ran:
                yield f"saga {saga.id} succeeded, and was undone"
        elif added != list(range(max(len(added), min(len(steps), _STEPS)))):
            yield f"saga {saga.id} had {len(steps)} steps, and the undos {added}"
        elif sorted(set(ran)) != added or ran != sorted(ran, reverse=True):
            yield f"saga {saga.id} has the undos {added}, which ran as {ran}"
        elif any(kind == "step" for kind, _ in events[len(events) - len(ran) :]):
            yield f"saga {saga.id} ran a step after an undo"


def chunks_in_order(timeline):
    """No category is in two chunks at once, and its tasks first succeed in order."""
    latest_call, highest, succeeded = {}, defaultdict(int), set()
    for call, event, members in timeline.chunk_events:
        for task_id, category in members:
            if event == "start":
                latest_call[category] = call
            elif latest_call[category] != call:
                yield f"the chunks {call} and {latest_call[category]} both ran {category}"
            elif event == "return" and task_id not in succeeded:
                if task_id < highest[category]:
                    yield f"task {task_id} ran after task {highest[category]}"
                succeeded.add(task_id)
                highest[category] = task_id


def chunks_exact(timeline):
    """Only bad tasks fail, and the ledger has one entry for each of its tasks."""
    rows = [row for row in timeline.evidence.side_rows if row.model.startswith("bulk.")]
    for row in rows:
        if row.status != ("Error" if json.loads(row.payload)["is_bad"] else "Complete"):
            yield f"task {row.id} with {row.payload} is {row.status}: {row.error_type}"
    expected = Counter(row.id for row in rows if row.model == "bulk.ledger")
    found = Counter(timeline.evidence.bulk_ledger)
    for task_id in (found - expected) + (expected - found):
        yield f"the ledger has {found[task_id]} entries of task {task_id}"


def _sagas(timeline):
    """Each saga's row, with those of its steps and of its undos."""
    children = defaultdict(list)
    for row in timeline.evidence.side_rows:
        children[row.parent_id, row.model].append(row)
    for saga in children[None, "saga"]:
        yield saga, children[saga.id, "saga.step"], children[saga.id, "saga.undo"]


def _step(row):
    return json.loads(row.payload)["step"]
