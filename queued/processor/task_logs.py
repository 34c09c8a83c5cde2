"""Collects the logs of running tasks, and stores them apart from the dispatch cycle.

So a log that cannot be stored never fails or delays a task.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from math import inf
from typing import Any

from queued.domain.batch import LaneClaim, LaneResult
from queued.domain.execution import POSTPONING, RETURNED, TaskRow
from queued.domain.task_log import TAIL_BYTES, Entry, KeepLogs, Logged, LogWindow
from queued.errors import DatabaseError, Refused
from queued.logs import LogThrottle
from queued.store.backends.base import TransactionOptions
from queued.store.database import DedicatedConnection
from queued.store.tasks import logs
from queued.store.tasks.logs import Block, LogChanges

# While so much waits for the database, tasks that begin get no log.
_MOST_WAITING_BYTES = 32 * 1024 * 1024
# The tail is stored in blocks of about this size, and a block is deleted whole.
_BLOCK_BYTES = 4096
_UNFINISHED_LINE_SECONDS = 0.75


class _StartLog:
    """Holds the log of one start, and knows which of its blocks are stored."""

    def __init__(self, row: TaskRow, claim: LaneClaim) -> None:
        self.row = row
        self.window = LogWindow()
        self.has_ended = False
        self.is_unwanted = False
        # Line numbers count from the database's clock, so they rise from one start to the next.
        self.start = int(claim.claimed_at * 1e6)
        self.last: int | None = None
        self._tail: deque[tuple[int, int]] = deque()
        self._tail_size = 0

    def take(self, changes: LogChanges) -> None:
        """Add what is new to the changes, and what has fallen out of the tail."""
        task_id, before = self.row.id, time.time() - _UNFINISHED_LINE_SECONDS
        head, has_gap, tail = self.window.take(inf if self.has_ended else before)
        if self.is_unwanted:
            changes.dropped += [(task_id, self.start, self.last)] if self.last else []
            return
        if self.last is None and (head or tail) and self.row.last_processed is not None:
            changes.restarted.append(task_id)
        changes.blocks += [self._block(head)] if head else []
        if has_gap:
            self.last = (self.last or self.start) + 1
        for entries in _grouped(tail):
            changes.blocks.append(self._block(entries))
            self._tail.append((changes.blocks[-1].last, sum(each.size for each in entries)))
            self._tail_size += self._tail[-1][1]
        old = []
        while self._tail and self._tail_size - self._tail[0][1] >= TAIL_BYTES:
            old.append(self._tail.popleft())
            self._tail_size -= old[-1][1]
        changes.dropped += [(task_id, old[0][0], old[-1][0])] if old else []

    def _block(self, entries: list[Entry]) -> Block:
        block = logs.block(self.row, self.start, self.last or self.start, entries)
        self.last = block.last
        return block


def _grouped(entries: list[Entry]) -> Iterable[list[Entry]]:
    first = size = 0
    for end, entry in enumerate(entries, start=1):
        size += entry.size
        if size >= _BLOCK_BYTES or end == len(entries):
            yield entries[first:end]
            first, size = end, 0


class LogBuffer:
    """Owns the logs that are not stored yet. One thread may fill it while another empties it."""

    def __init__(self) -> None:
        self.keep: KeepLogs = "all"
        self.has_news = threading.Event()
        # By task id, the starts that have logged and not ended.
        self.running: dict[int, _StartLog] = {}
        self._changed: dict[_StartLog, None] = {}
        self._size = 0
        self._highest = 0
        self._lock = threading.Lock()

    def add(self, logged: Logged, row: TaskRow, claim: LaneClaim) -> None:
        if self.keep == "none":
            return
        with self._lock:
            if (log := self.running.get(row.id)) is None:
                if self._size > _MOST_WAITING_BYTES:
                    return
                log = self.running[row.id] = _StartLog(row, claim)
            before = log.window.size
            log.window.add(*logged[1:4])
            self._size += log.window.size - before
            self._note_change(log)

    def end(self, result: LaneResult) -> None:
        """Close the logs of the tasks that have ended. A chunk's other tasks get a pointer."""
        leader = result.claim.rows[0].id
        if result.claim.members and result.started and leader in self.running:
            text = f"It ran in a chunk, whose log is that of task {leader}.".encode()
            for row in (row for claim in result.claim.members for row in claim.rows):
                if row.id != leader:
                    self.add(Logged(row.id, time.time(), "info", text), row, result.claim)
        with self._lock:
            for row, outcome in zip(result.started, result.outcomes, strict=True):
                kinds = [each.kind for each in outcome.parts or [outcome] if each]
                is_fine = all(kind == RETURNED or kind in POSTPONING for kind in kinds)
                members = [each for claim in result.claim.members for each in claim.rows]
                for each in members or [row]:
                    self._end(each.id, is_unwanted=is_fine and self.keep == "failed")

    def end_all(self) -> None:
        with self._lock:
            for task_id in list(self.running):
                self._end(task_id, is_unwanted=False)

    def take(self) -> LogChanges:
        changes = LogChanges()
        with self._lock:
            self.has_news.clear()
            changed, self._changed, self._size = self._changed, {}, 0
        for log in changed:
            with self._lock:
                if log.last is None:  # The clock may not have moved since the task's last start.
                    log.start = max(log.start, self._highest)
                log.take(changes)
                if log.has_ended:
                    self._highest = max(self._highest, (log.last or 0) + 1)
                elif log.window.has_unfinished_line:
                    self._note_change(log)
        return changes

    def _end(self, task_id: int, *, is_unwanted: bool) -> None:
        if log := self.running.pop(task_id, None):
            log.has_ended, log.is_unwanted = True, is_unwanted
            self._note_change(log)

    def _note_change(self, log: _StartLog) -> None:
        if not self._changed:
            self.has_news.set()
        self._changed[log] = None


class LogWriter:
    """Stores a buffer's logs. It tries again after an outage, and gives up what is refused."""

    def __init__(self, buffer: LogBuffer, connection: DedicatedConnection, log: Any) -> None:
        self.connection = connection
        self._buffer = buffer
        self._log = log
        self._unsent = LogChanges()
        self._storing = threading.Lock()
        self._warnings = LogThrottle(60, time.monotonic)

    def store(self, options: TransactionOptions) -> bool:
        """Store what is new. Return False if some of it has to wait."""
        if not self._storing.acquire(timeout=1):
            return False
        try:
            if self._unsent:
                self._write(options)
            self._unsent = self._buffer.take()
            if self._unsent:
                self._write(options)
        except Refused as error:
            self._unsent = LogChanges()
            if self._warnings.allows("refused"):
                self._log.warning("task logs dropped", reason=str(error))
        except DatabaseError:
            return False  # Other threads report an outage.
        finally:
            self._storing.release()
        return not self._unsent

    def step(self, options: Callable[[], TransactionOptions | None]) -> float:
        """Wait a while for something to store, and store it. Return the pause until the next."""
        if not (self._unsent or self._buffer.has_news.wait(5)):
            return 0
        current = options()
        return 0.25 if current and self.store(current) else 1

    def _write(self, options: TransactionOptions) -> None:
        with self.connection.transaction(options) as session:
            logs.write(session, self._unsent)
        self._unsent = LogChanges()
