"""Random trees, failures, kills and commands, compared with `model.py` after every move.

For a longer search: QUEUED_TREE_SEEDS=500 pytest tests/features/trees/test_model.py
"""

import contextlib
import os
import random

import pytest

from queued import Fail, LeaseLost, Processor, Snooze, service
from queued.store.database import Database
from queued.store.processors import leases
from tests.features.trees.model import CLEANUP, HOOK, Model

SEEDS = range(int(os.environ.get("QUEUED_TREE_SEEDS", 3)))
CATEGORIES = ["default", "red", "blue"]
MOVES = 250
ERRORS = {"raise": ValueError, "fail": Fail, "snooze": lambda: Snooze("1h")}
LONG_AGO = "'2020-01-01 00:00:00'"
ROWS = (
    "SELECT id, parent_id, run_category, priority, status, run_at IS NOT NULL, number_of_trials,"
    " executed, child_failed FROM queue ORDER BY id"
)


class Game:
    """Makes each move twice: on a real queue with two processors, and on the model."""

    def __init__(self, project, queue, seed):
        self.project, self.queue = project, queue
        self.chance = random.Random(seed)
        self.model = Model()
        self.moves = []
        self.script = None
        self.database = Database(project.database_url)
        service("plain")(type("Plain", (), {"run": self.act}))
        service("hooked")(
            type("Hooked", (), dict.fromkeys(["run", "child_tasks_completed", "cleanup"], self.act))
        )
        self.processors = {name: Processor(queue, name=name).__enter__() for name in ("a", "b")}
        self.taken = {}

    def close(self):
        for processor in self.processors.values():
            processor.__exit__(None, None, None)
        self.database.close()

    def act(self, task):
        outcome, children = self.script
        for child in children:
            task.add_child(**child)
        if outcome != "return":
            raise ERRORS[outcome]()

    def new_spec(self):
        spec = {
            "model": self.chance.choice(["plain", "hooked", "hooked"]),
            "max_executions": self.chance.choice([0, 1, 2, 3]),
            "break_on_child_fail": self.chance.random() < 0.4,
        }
        if self.chance.random() < 0.3:
            spec["run_category"] = self.chance.choice(CATEGORIES)
        if self.chance.random() < 0.1:
            spec["priority"] = self.chance.randint(-1, 1)
        return spec

    def pick(self, condition):
        nodes = [node for node in self.model.nodes.values() if condition(node)]
        return self.chance.choice(nodes) if nodes else None

    def note(self, *move):
        self.moves.append(" ".join(map(str, move)))

    def check(self):
        expected = [
            (
                *(n.id, n.parent and n.parent.id, n.category, n.priority),
                *(n.status, n.delayed, n.trials, n.executed, n.child_failed),
            )
            for n in self.model.nodes.values()
        ]
        assert self.project.sql(ROWS) == expected

    def add(self):
        if sum(not node.final for node in self.model.nodes.values()) < 8:
            spec = self.new_spec()
            self.note("add", self.queue.add(**spec), spec)
            self.model.add(spec)

    def work(self):
        name = self.chance.choice(list(self.processors))
        return self.finish(name) if name in self.taken else self.take(name)

    def take(self, name):
        if task := self.processors[name].get_task():
            self.note(name, "takes", task.id, task.step)
            node = self.model.head(task.run_category)
            assert (task.id, task.step) == (node and node.id, node and node.step)
            self.model.start(node)
            assert (task.status, task.number_of_trials) == (node.status, node.trials)
            self.taken[name] = task
        return task

    def finish(self, name, *, calmly=False):
        task = self.taken.pop(name)
        node = self.model.nodes[task.id]
        outcome = self.chance.choices(["return", *ERRORS], [14, 3, 2, 1])[0]
        fertile = node.step == "run" or (node.step != CLEANUP and self.chance.random() < 0.15)
        width = self.chance.randint(0, max(0, 4 - node.depth)) if fertile else 0
        children = [self.new_spec() for _ in range(width)]
        has_no_code = node.step == HOOK and not node.hooked
        self.script = ("return", []) if calmly or has_no_code else (outcome, children)
        self.note(name, "ends", task.id, *self.script)
        self.processors[name].execute(task)
        self.model.finish(node, *self.script)

    def kill(self):
        """Take a processor over, as after its death. What it then reports must be refused."""
        if not self.taken:
            return
        name = self.chance.choice(list(self.taken))
        task, dead = self.taken.pop(name), self.processors[name]
        self.note(name, "dies on", task.id)
        with self.database.transaction() as session:
            (row,) = (row for row in leases.everyone(session) if row.name == name)
            leases.remove(session, self.database.backend, row.id, "killed")
        self.model.finish(self.model.nodes[task.id], "interrupt")
        self.script = "return", [self.new_spec()]
        with pytest.raises(LeaseLost):
            dead.execute(task)
        dead.__exit__(None, None, None)
        self.processors[name] = Processor(self.queue, name=name).__enter__()

    def cancel(self):
        if node := self.pick(lambda node: not node.final):
            self.note("cancel", node.id)
            self.queue.cancel(node.id)
            self.model.cancel(node)

    def retry(self):
        def can_retry(node):
            at_rest = not any(each.running for each in (node, *node.descendants()))
            # The model does not say when a parent that is retrying its hook goes back to waiting.
            parent = node.parent
            in_hook = parent and parent.step == HOOK and (parent.running or parent.is_trial)
            return node.final and not node.is_all_complete and at_rest and not in_hook

        if node := self.pick(can_retry):
            self.note("retry", node.id)
            self.queue.retry(node.id)
            self.model.retry(node)

    def pass_time(self):
        if name := self.idle_processor():
            self.note("delays end")
            self.project.sql(f"UPDATE queue SET run_at = {LONG_AGO} WHERE run_at IS NOT NULL")
            self.model.make_due()
            self.take(name)

    def pass_deadline(self):
        node = self.pick(lambda node: not node.final and not node.running)
        if node and (name := self.idle_processor()):
            self.note("deadline of", node.id)
            self.project.sql(f"UPDATE queue SET deadline = {LONG_AGO} WHERE id = {node.id}")
            self.model.expire(node)
            self.take(name)

    def idle_processor(self):
        return next((name for name in self.processors if name not in self.taken), None)

    def play(self):
        weights = {self.work: 75, self.add: 7, self.pass_time: 6, self.kill: 4, self.retry: 4}
        weights |= {self.cancel: 2, self.pass_deadline: 2}
        for move in self.chance.choices(list(weights), list(weights.values()), k=MOVES):
            move()
            self.check()

    def play_to_the_end(self):
        for name in list(self.taken):
            self.finish(name, calmly=True)
        self.pass_time()
        while self.taken or any(map(self.take, self.processors)):
            self.finish(next(iter(self.taken)), calmly=True)
            self.check()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_queue_does_what_the_model_does(project, local_queue, seed):
    with contextlib.closing(Game(project, local_queue, seed)) as game:
        try:
            game.play()
            game.play_to_the_end()
        finally:
            print(*game.moves, sep="\n")

    nodes = game.model.nodes.values()
    assert any(node.parent for node in nodes)
    assert [node for node in nodes if not node.final or node.step] == []
