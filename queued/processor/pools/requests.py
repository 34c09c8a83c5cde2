"""Answers what running tasks ask of the database, and stores their checkpoints.

All the checkpoints that have gathered during one commit share the next.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from queued.domain.requests import Answer, CheckpointRequest, Request, Verdict
from queued.errors import DatabaseError, Refused
from queued.processor.background.threads import BackgroundThreads
from queued.processor.event_loop import EventLoop
from queued.processor.lease.heartbeat import Lease
from queued.processor.pools.handle import WorkerHandle
from queued.store.database import DedicatedConnection
from queued.store.queries import task_requests
from queued.store.tasks import checkpoints
from queued.store.tasks.checkpoints import Asked

_RETRY_SECONDS = 0.2
_LOCKED_RETRY_SECONDS = 0.005
_MOST_AT_ONCE = 500


class _Waiting(NamedTuple):
    """Holds a request that has no answer yet."""

    asked: Asked
    worker: WorkerHandle


class TaskRequestHandler:
    """Takes requests on the main thread, carries them out on another, and sends the answers."""

    def __init__(
        self,
        loop: EventLoop,
        threads: BackgroundThreads,
        connection: DedicatedConnection,
        lease: Callable[[], Lease | None],
    ) -> None:
        self.connection = connection
        self._loop = loop
        self._submit = threads.serial_executor("requests")
        self._stopped = threads.stopped
        self._lease = lease
        # These two are the main thread's.
        self._waiting: deque[_Waiting] = deque()
        self._is_writing = False

    def handle(self, worker: WorkerHandle, request: Request) -> None:
        if isinstance(request, CheckpointRequest):
            self._add_to_batch(worker, request)
        else:
            self._submit(partial(self._read, worker, request))

    def _read(self, worker: WorkerHandle, request: Request) -> None:
        """Answer a read. Through an outage the task waits, as long as its timeout lets it."""
        while not worker.is_ending:
            try:
                with self.connection.session() as session:
                    answer = task_requests.answer(session, request)
            except Refused as error:
                answer = Verdict.REFUSED.value, str(error)
            except DatabaseError:
                if self._stopped.wait(_RETRY_SECONDS):
                    return
                continue
            self._loop.call(partial(worker.reply, request, answer))
            return

    def _add_to_batch(self, worker: WorkerHandle, request: CheckpointRequest) -> None:
        lease, cycle = self._lease(), worker.cycle_of(request.task_id)
        if lease is None or cycle is None:
            worker.reply(request, (Verdict.LOST.value, None))
            return
        self._waiting.append(_Waiting(Asked(request, lease.id, cycle), worker))
        if not self._is_writing:
            self._is_writing = True
            # Not at once, so that the other requests that are being read go with it.
            self._loop.call(self._start_batch)

    def _start_batch(self) -> None:
        lease = self._lease()
        if lease is None:  # The workers are being killed.
            self._waiting.clear()
        batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), _MOST_AT_ONCE))]
        self._is_writing = bool(batch)
        if lease and batch:
            self._submit(partial(self._write, batch, lease))

    def _write(self, batch: list[_Waiting], lease: Lease) -> None:
        """Carry a batch out. Through an outage the tasks wait, as long as their timeouts let them.

        A commit whose reply was lost is simply made again, which changes nothing.
        """
        try:
            answers = self._answers([each.asked for each in batch], lease)
        except DatabaseError:
            answers = [None] * len(batch)
            self._stopped.wait(_RETRY_SECONDS)
        if not any(answers):
            self._stopped.wait(_LOCKED_RETRY_SECONDS)
        self._loop.call(partial(self._end_batch, batch, answers))

    def _answers(self, asked: Sequence[Asked], lease: Lease) -> list[Answer | None]:
        connection = self.connection
        # On a server even a read gets a transaction, for the sake of the planner's settings.
        row_locks = connection.database.backend.capabilities.row_locks
        try:
            with (
                connection.transaction(lease.transaction_options())
                if row_locks or checkpoints.writes(asked)
                else connection.session()
            ) as session:
                return checkpoints.answer(session, asked)
        except Refused as error:
            if len(asked) == 1:
                return [(Verdict.REFUSED.value, str(error))]
        half = len(asked) // 2
        return self._answers(asked[:half], lease) + self._answers(asked[half:], lease)

    def _end_batch(self, batch: list[_Waiting], answers: list[Answer | None]) -> None:
        for waiting, answer in zip(batch, answers, strict=True):
            (request, *_), worker = waiting
            if answer is None:
                # A result whose worker has died is still worth recording, while the fence allows.
                self._waiting.append(waiting)
            elif answer[0] == Verdict.GO_ON and worker.is_stopping(request.task_id):
                worker.reply(request, (Verdict.STOP.value, None))
            else:
                worker.reply(request, answer)
        self._start_batch()
