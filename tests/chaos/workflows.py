"""Sagas and chunked tasks, which go on beside a run's other tasks and have checks of their own."""

import itertools
import threading
import time
from random import Random

from queued import Fail, QueuedError, Task, current_task, service
from tests.chaos import journal

STEPS, FANNED_OUT = 3, 2
_FEWEST_ROUNDS = 8
_BEAT = 0.02


class Adder(threading.Thread):
    """Adds a saga and some chunked tasks, again and again. It cancels some of the sagas."""

    def __init__(self, queue, seed):
        super().__init__()
        self._queue, self._random = queue, Random(f"{seed} workflows")
        self._is_done = False

    def finish(self):
        self._is_done = True
        self.join()

    def run(self):
        for number in itertools.count():
            if self._is_done and number >= _FEWEST_ROUNDS:
                return
            try:
                self._add(number)
            except QueuedError:
                time.sleep(0.2)

    def _add(self, number):
        random, queue = self._random, self._queue
        plan = {"fails_at": random.randrange(STEPS) if number % 3 == 1 else None}
        saga = queue.add("saga", plan, run_category=f"saga:{number % 4}", max_executions=0)
        queue.add_many(
            {
                "model": model,
                "payload": {"is_bad": model == "bulk.push" and number % 8 == 2 and n == 3},
                "run_category": f"{model}:{random.randrange(4)}",
                "max_executions": 12,
            }
            for model in ("bulk.push", "bulk.ledger")
            for n in range(8)
        )
        time.sleep(random.uniform(0.1, 0.6))
        if number % 3 == 2:
            queue.cancel(saga)


@service("saga")
def saga(plan):
    task, results = current_task(), []

    def step(number):
        payload = {"step": number, "fails": number == plan["fails_at"]}
        category = f"saga.step:{task.id}:{number}" if number % 2 else task.run_category
        return {"model": "saga.step", "payload": payload, "run_category": category}

    for number in range(STEPS):
        task.undo(f"undo {number}", "saga.undo", {"step": number}, max_executions=0)
        results.append(task.call(f"step {number}", **step(number), max_executions=0))
    more = [step(number) | {"max_executions": 0} for number in range(STEPS, STEPS + FANNED_OUT)]
    return results + task.call_many("more", more)


@service("saga.step")
def saga_step(payload):
    time.sleep(_BEAT)
    journal.write("saga", current_task().parent_id, "step", payload["step"])
    if payload["fails"]:
        raise Fail("refused")
    return payload["step"]


@service("saga.undo")
def saga_undo(payload):
    journal.write("saga", current_task().parent_id, "undo", payload["step"])
    time.sleep(_BEAT)


@service("bulk.push", chunk=10, chunk_wait="100ms")
def push(tasks: list[Task]):
    call = f"{tasks[0].id}.{tasks[0].number_of_trials}.{time.monotonic_ns()}"
    members = [(task.id, task.run_category) for task in tasks]
    journal.write("chunk", call, "start", members)
    time.sleep(_BEAT)
    is_bad = any(task.payload["is_bad"] for task in tasks)
    journal.write("chunk", call, "raise" if is_bad else "return", members)
    if is_bad:
        raise ValueError("one of these is bad")


# Only a timeout frees a worker whose own connection has gone silent.
@service("bulk.ledger", chunk=10, transactional=True, timeout=8)
def ledger(tasks: list[Task]):
    rows = ", ".join(f"({task.id})" for task in tasks)
    current_task().connection.exec_driver_sql(f"INSERT INTO bulk_ledger VALUES {rows}")
