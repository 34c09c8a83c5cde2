"""Answering what running tasks ask of the database."""

from functools import partial
from typing import Any

from queued.model.errors import DatabaseError
from queued.processor.background.threads import BackgroundThreads
from queued.processor.event_loop import EventLoop
from queued.processor.pool.handle import WorkerHandle, WorkerState
from queued.store.connection import DedicatedConnection
from queued.store.queries import task_requests

_RETRY_SECONDS = 0.2


class TaskRequestHandler:
    def __init__(
        self, loop: EventLoop, threads: BackgroundThreads, link: DedicatedConnection
    ) -> None:
        self.link = link
        self._loop = loop
        self._stopped = threads.stopped
        self._run_errand = threads.errands("questions")

    def ask(self, worker: WorkerHandle, question: tuple[Any, ...]) -> None:
        self._run_errand(partial(self._answer, worker, question))

    def _answer(self, worker: WorkerHandle, question: tuple[Any, ...]) -> None:
        """Through an outage the task waits, for as long as its timeout lets it."""
        while worker.state != WorkerState.ENDING:
            try:
                with self.link.session() as session:
                    answer = task_requests.answer(session, *question)
            except DatabaseError:
                if self._stopped.wait(_RETRY_SECONDS):
                    return
            else:
                self._loop.call(partial(worker.process.send, answer))
                return
