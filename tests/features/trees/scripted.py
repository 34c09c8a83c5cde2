"""Services that do as their payload says. This file is copied into a project and runs in workers.

A payload has a `name`, and for each step a list: what its first start does, what its second does,
and so on. After the end of the list a step succeeds.
"""

import os

from probes import FOLDER, note, pass_gate

from queued import Fail, Snooze, service


def _count_start(task):
    """How often this step has started before, by a record that no kill can undo."""
    with (FOLDER / f"{task.id}.{task.step}.starts").open("ab", buffering=0) as tally:
        tally.write(b".")
        return tally.tell() - 1


def play(task, children):
    script = task.payload.get(task.step, [])
    earlier = _count_start(task)
    seen = {"status": task.status, "child_failed": task.child_failed, "meta": task.meta_data}
    note(task.step, name=task.payload["name"], processor=task.processor_id, **seen)
    for child in task.payload.get(children, []):
        task.add_child(**child)
    for action in script[earlier].split(", ") if earlier < len(script) else ():
        match action.split():
            case ["raise"]:
                raise ValueError("out of paper")
            case ["fail"]:
                raise Fail("no such file")
            case ["snooze", seconds]:
                raise Snooze(float(seconds))
            case ["exit"]:
                os._exit(3)
            case ["false"]:
                return False
            case ["return", value]:
                return value
            case ["gate", name]:
                pass_gate(name)
            case ["set", key, value]:
                task.update_meta(key, value)
            case ["set_root", key, value]:
                task.update_meta(key, value, root=True)
            case ["adopt"]:
                task.add_child("plain", {"name": "late"})
            case _:
                raise Fail(f"the test's script has an unknown action: {action}")
    return None


@service("plain")
class Plain:
    def run(self, task):
        return play(task, "children")


@service("hooked")
class Hooked(Plain):
    def child_tasks_completed(self, task):
        return play(task, "later_children")

    def cleanup(self, task):
        play(task, None)


service("transactional", transactional=True)(Hooked)
