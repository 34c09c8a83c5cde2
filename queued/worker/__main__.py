"""A worker: load the services, then run batches until the processor closes the line."""

import logging
import os
import pickle
import sys
from collections.abc import Callable
from functools import cached_property
from time import monotonic
from typing import Any

from queued.logs.handler import StructlogHandler
from queued.model.batch import BATCH_EXPIRY
from queued.model.errors import ConfigError
from queued.model.execution import Outcome, OutcomeKind, TaskRow
from queued.services.loop import await_if_needed
from queued.services.registry import Registry
from queued.services.runner import Runner
from queued.services.service import describe
from queued.services.task import Task, process_wide
from queued.worker import protocol
from queued.worker.channel import ProcessorChannel
from queued.worker.process_state import ProcessState, die_with


class Worker:
    def __init__(self, line: ProcessorChannel, settings: dict[str, Any]) -> None:
        self.line = line
        self.settings = settings
        self.registry = Registry(settings["sources"])
        self.runner = Runner(self.registry.services, self.registry.around_task)
        self.surroundings = ProcessState()

    def serve(self) -> None:
        targets = {model: describe(each.target) for model, each in self.registry.services.items()}
        self.line.send(protocol.READY, self.registry.options(), targets)
        self.line.ring()
        while (batch := self.line.receive()) is not None:
            self.run_batch(*batch)
            self.line.send(protocol.IDLE)
            self.line.ring()
            self.surroundings.after_batch()
        if self.registry.worker_stop:
            try:
                await_if_needed(self.registry.worker_stop())
            except Exception:
                self.line.logger().exception("the worker_stop hook failed")

    def run_batch(self, parts: list[Any], transaction: tuple[Any, ...] | None) -> None:
        # Before the clock starts: loading SQLAlchemy is no part of a task's timeout.
        run = self.transactional_runner(*transaction) if transaction else self.runner.run
        line, began = self.line, monotonic()
        line.send(protocol.BEGAN, began)
        for rows, inherited in parts:
            for row in rows:
                process_wide[0] = task = Task(tuple.__new__(TaskRow, row), inherited, line)
                outcome = run(task)
                process_wide[0] = None
                self.surroundings.after_task()
                # What comes next in the lane may have changed: a retry, a child, or meta_data.
                ends_part = (
                    outcome.kind != OutcomeKind.RETURNED
                    or bool(task._children)
                    or task._changed_root
                )
                line.send(protocol.ENDED, monotonic(), ends_part, _plain(outcome))
                # After the report: that order lets the processor take the rest back unasked.
                if monotonic() > began + BATCH_EXPIRY:
                    return
                if ends_part:
                    break

    def transactional_runner(self, rules: str, *ownership: Any) -> Callable[[Task], Outcome]:
        from queued.model.rules import Rules
        from queued.services.transactional import run_in_transaction

        setting = self.database, Rules.from_json(rules)
        return lambda task: run_in_transaction(self.runner, task, *setting, *ownership)

    @cached_property
    def database(self) -> Any:
        from queued.store.database import Database

        return Database(self.settings["url"], self.settings["schema"])


def _plain(outcome: Outcome) -> tuple[Any, ...]:
    return (
        int(outcome.kind),
        *outcome[1:6],
        outcome.effects and tuple(outcome.effects),
        outcome.stored,
    )


def main() -> None:
    die_with(int(sys.argv[3]))
    line = ProcessorChannel(int(sys.argv[1]), int(sys.argv[2]))
    if (pickled := line.receive()) is None:
        return
    settings = pickle.loads(pickled)
    line.quiet = settings["quiet"]
    forwarder = StructlogHandler(lambda: task.log if (task := process_wide[0]) else line.logger())
    logging.basicConfig(level=logging.INFO, handlers=[forwarder])
    logging.captureWarnings(True)
    try:
        worker = Worker(line, settings)
    except ConfigError as error:
        line.send(protocol.BROKEN, str(error))
        line.ring()
        return
    try:
        worker.serve()
    except OSError:
        os._exit(1)  # The line is gone: the processor died, or a service closed it.


if __name__ == "__main__":
    main()
