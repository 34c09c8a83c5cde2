"""Checks what debounced tasks wrote to the journal, and the ticks that the database noted."""

from collections import Counter


def last_payloads_ran(timeline):
    """A task runs only the last payload that an add gave it. A key's last payload runs last."""
    for key, events in timeline.debounced.items():
        last_added = {task_id: version for event, version, task_id in events if event == "added"}
        # An add that raised may have been stored all the same.
        unsure = {version for event, version, _ in events if event == "refused"}
        runs = [(version, task_id) for event, version, task_id in events if event == "ran"]
        for task_id, last in last_added.items():
            ran = {version for version, id_ in runs if id_ == task_id}
            if not ran <= {last, *(version for version in unsure if version > last)}:
                yield f"task {task_id} was given version {last} of {key}, and ran {sorted(ran)}"
        versions = [version for version, _ in runs]
        sure = [version for version in versions if version not in unsure]
        if max(versions, default=-1) < max(last_added.values(), default=-1):
            yield f"the last version of {key} never ran, only {versions}"
        elif sure != sorted(sure):
            yield f"an older version of {key} ran after a newer one: {versions}"


def ticks_fired_once(timeline):
    """No tick adds two tasks, and none adds its task ahead of time."""
    ticks = timeline.evidence.ticks
    for (name, tick), count in Counter((name, tick) for name, tick, _ in ticks).items():
        if count > 1:
            yield f"{name} fired {count} times for {tick}"
    yield from (f"{name} fired before {tick}" for name, tick, is_early in ticks if is_early)
