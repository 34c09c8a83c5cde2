"""Extends a processor's lease without the write lock, through a file beside the database.

One long write, such as an add of millions of tasks, keeps every processor from renewing. All
processors of a SQLite queue are on one host, so they can read each other's files instead. A file's
modification time is the end of the lease.
"""

import contextlib
import os
import time
from pathlib import Path

from queued.domain.clock import is_future
from queued.private_files import create_lock_file


class LeaseFiles:
    """Keeps one empty file for each processor that is waiting for the write lock."""

    def __init__(self, database: Path) -> None:
        self._database = database

    def extend(self, processor_id: int, until: float) -> bool:
        file = self._file(processor_id)
        try:
            create_lock_file(file)
            os.utime(file, (until, until))
        except OSError:
            return False
        return True

    def extended_until(self, processor_id: int) -> float:
        try:
            written = self._file(processor_id).stat()
        except OSError:
            return 0
        if not is_future(written.st_ctime, time.time()):
            return written.st_mtime
        until = time.time() + written.st_mtime - written.st_ctime
        self.extend(processor_id, until)
        return until

    def remove(self, processor_id: int) -> None:
        with contextlib.suppress(OSError):
            self._file(processor_id).unlink()

    def _file(self, processor_id: int) -> Path:
        return Path(f"{self._database}-lease-{processor_id}")
