"""Describing trees of the services in `scripted.py`, and watching them run."""

from pathlib import Path

from tests.support.waiting import wait_until

SCRIPTED = Path(__file__).with_name("scripted.py").read_text()
STEPS = {"run": "run", "child_tasks_completed": "completed", "cleanup": "cleanup"}


def plain(name, *children, run=(), later=(), completed=(), cleanup=(), **options):
    """A task without hooks. `run`, `completed` and `cleanup` are scripts, or one line of one."""
    scripts = {"run": run, "child_tasks_completed": completed, "cleanup": cleanup}
    payload = {step: [line] if isinstance(line, str) else line for step, line in scripts.items()}
    payload |= {"name": name, "children": children, "later_children": later}
    return {"model": "plain", "payload": payload, **options}


def hooked(name, *children, **options):
    """A task with both hooks. `later` are children that `child_tasks_completed` adds."""
    return plain(name, *children, **options) | {"model": "hooked"}


class Forest:
    """The trees of one test, in a category of their own unless they name another."""

    def __init__(self, project, category):
        self.project = project
        self.category = category
        self.roots = []

    @property
    def queue(self):
        return self.project.queue

    def plant(self, *trees):
        self.roots += self.queue.add_many({"run_category": self.category, **t} for t in trees)
        return self.roots[-1]

    def tasks(self):
        """Every task by name. A child that was stored twice fails the test."""
        found = {}
        for (task_id,) in self._select("id"):
            task = self.queue.get(task_id)
            assert found.setdefault(task.payload["name"], task) is task, f"{task} is doubled"
        return found

    def __getitem__(self, name):
        return self.tasks()[name]

    def statuses(self):
        return {name: task.status for name, task in self.tasks().items()}

    def journal(self, event=None, **fields):
        ids = {task_id for (task_id,) in self._select("id")}
        return [entry for entry in self.project.journal(event, **fields) if entry["id"] in ids]

    def steps(self):
        """What started, in order: "a" for a run, else "a completed" or "a cleanup"."""
        lines = (f"{entry['name']} {STEPS[entry['event']]}" for entry in self.journal())
        return [line.removesuffix(" run") for line in lines]

    def history(self, name):
        return [(t.trial, t.step, t.error_type) for t in self.queue.history(self[name].id)]

    def wait_for_step(self, step, times=1):
        wait_until(lambda: self.steps().count(step) >= times, f'"{step}" to start')

    def wait_for(self, name, status, **columns):
        task = wait_until(lambda: self.tasks().get(name), f'"{name}" to be stored')
        return self.project.wait_for(task.id, status, **columns)

    def settle(self):
        """Wait until every task is final and no cleanup is owed."""

        def at_rest():
            rows = self._select("status, finished, step")
            return all(
                status != "Pending" and finished and not step for status, finished, step in rows
            )

        wait_until(at_rest, "the trees to finish")
        return self.tasks()

    def grow(self, *trees):
        self.plant(*trees)
        return self.settle()

    def _select(self, columns):
        roots = ", ".join(map(str, self.roots))
        return self.project.sql(
            f"SELECT {columns} FROM queue WHERE coalesce(root_id, id) IN ({roots}) ORDER BY id"
        )
