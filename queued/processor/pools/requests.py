"""Answers what running tasks ask of the database."""

from collections.abc import Callable
from functools import partial

from queued.domain.requests import CheckpointRequest, Request
from queued.errors import DatabaseError
from queued.processor.background.threads import BackgroundThreads
from queued.processor.event_loop import EventLoop
from queued.processor.lease.heartbeat import Lease
from queued.processor.pools.checkpoints import CheckpointWriter
from queued.processor.pools.handle import WorkerHandle
from queued.store.connection import DedicatedConnection
from queued.store.queries import task_requests

_RETRY_SECONDS = 0.2


class TaskRequestHandler:
    """Runs the workers' requests on a thread of its own, and sends each reply back."""

    def __init__(
        self,
        loop: EventLoop,
        threads: BackgroundThreads,
        connection: DedicatedConnection,
        lease: Callable[[], Lease | None],
    ) -> None:
        self.connection = connection
        self._loop = loop
        self._stopped = threads.stopped
        self._submit = threads.serial_executor("requests")
        self._checkpoints = CheckpointWriter(loop, connection, self._submit, self._stopped, lease)

    def handle(self, worker: WorkerHandle, request: Request) -> None:
        if isinstance(request, CheckpointRequest):
            self._checkpoints.handle(worker, request)
        else:
            self._submit(partial(self._answer, worker, request))

    def _answer(self, worker: WorkerHandle, request: Request) -> None:
        """Answer a request. Through an outage the task waits, as long as its timeout lets it."""
        while not worker.is_ending:
            try:
                with self.connection.session() as session:
                    answer = task_requests.answer(session, request)
            except DatabaseError:
                if self._stopped.wait(_RETRY_SECONDS):
                    return
            else:
                self._loop.call(partial(worker.reply, request, answer))
                return
