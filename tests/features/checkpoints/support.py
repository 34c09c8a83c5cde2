"""What the tests of checkpoints share."""

import itertools

from tests.support.waiting import wait_until

KINDS = ["sync", "async", "shared.sync", "shared.async"]
_numbers = itertools.count()


def unique(word):
    return f"{word}:{next(_numbers)}"


def add(project, model, *steps, linger=None, **options):
    options.setdefault("run_category", unique("c"))
    return project.queue.add(model, {"steps": steps, "linger": linger}, **options)


def calls(project, task_id):
    return [entry["name"] for entry in project.journal("call", id=task_id)]


def wait_for_entry(project, event, task_id, **fields):
    what = f"{event} of task {task_id}"
    return wait_until(lambda: project.journal(event, id=task_id, **fields), what)[0]


def wait_until_suspended(project, task_id, reason):
    def suspended():
        details = project.queue.details(task_id)
        # The task is read before its wait, so it may have been running still.
        is_waiting = details.waiting_for and details.task.status != "Processing"
        return is_waiting and details.waiting_for.reason == reason and details

    return wait_until(suspended, f"task {task_id} to wait for a {reason}")


def recorded(project, task_id):
    return [each.name for each in project.queue.details(task_id).checkpoints]
