"""What the handlers wrote: which task ran when."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.handler import RECORD
from benchmarks.harness.processes import BenchmarkError, Daemon


class Record(NamedTuple):
    number: int
    start: float
    end: float


class Trace:
    def __init__(self, folder: Path, sleep: float = 0) -> None:
        self.path = folder / "trace"
        self.path.write_bytes(b"")
        self.env = {"BENCH_TRACE": str(self.path), "BENCH_SLEEP": str(sleep)}

    def count(self) -> int:
        return self.path.stat().st_size // RECORD.size

    def records(self) -> list[Record]:
        return [Record(*fields) for fields in RECORD.iter_unpack(self.path.read_bytes())]

    def wait_for(self, count: int, seconds: float, daemons: Sequence[Daemon]) -> bool:
        """Watch the file's size, which costs the run nothing, unlike asking the database."""
        deadline = time.monotonic() + seconds
        while self.count() < count:
            if time.monotonic() > deadline:
                return False
            for daemon in daemons:
                daemon.check_alive()
            time.sleep(0.005)
        return True

    def wait_for_first(self, daemons: Sequence[Daemon]) -> None:
        if not self.wait_for(1, 120, daemons):
            raise daemons[0].error("No task ran in two minutes")


def check_order(records: Sequence[Record], categories: int) -> None:
    """Task n is in category n % categories: each must see its own once, in order, one at a time."""
    latest: dict[int, Record] = {}
    for record in records:
        category = record.number % categories
        previous = latest.get(category)
        due = previous.number + categories if previous else category
        if record.number != due:
            raise BenchmarkError(f"Task {record.number} ran when task {due} was next")
        if previous and record.start < previous.end:
            raise BenchmarkError(f"Task {record.number} overlapped task {previous.number}")
        latest[category] = record
