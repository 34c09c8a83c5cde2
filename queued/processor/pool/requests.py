"""Answering what running tasks ask of the database."""

from functools import partial

from queued.model.errors import DatabaseError
from queued.model.requests import Request
from queued.processor.background.threads import BackgroundThreads
from queued.processor.event_loop import EventLoop
from queued.processor.pool.handle import WorkerHandle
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

    def ask(self, worker: WorkerHandle, request: Request) -> None:
        self._run_errand(partial(self._answer, worker, request))

    def _answer(self, worker: WorkerHandle, request: Request) -> None:
        """Through an outage the task waits, for as long as its timeout lets it."""
        while not worker.is_ending:
            try:
                with self.link.session() as session:
                    answer = task_requests.answer(session, request)
            except DatabaseError:
                if self._stopped.wait(_RETRY_SECONDS):
                    return
            else:
                self._loop.call(partial(worker.reply, request, answer))
                return
