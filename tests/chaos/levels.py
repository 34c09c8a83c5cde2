"""Memory and open files of the processes that live through a run."""

import contextlib
from collections import defaultdict
from statistics import median
from typing import NamedTuple

import psutil

from tests.chaos.faults import is_worker

_MIB = 2**20
# Allocators grow in steps, and workers and connections come and go.
_MEMORY_SLACK, _FILES_SLACK = 4, 8


class Level(NamedTuple):
    """The medians of the second and of the last quarter of a process's samples."""

    role: str
    early_mib: float
    late_mib: float
    early_files: float
    late_files: float

    @property
    def grew(self):
        more_memory = self.late_mib - self.early_mib > _MEMORY_SLACK
        return more_memory or self.late_files - self.early_files > _FILES_SLACK

    def __str__(self):
        memory = f"{self.early_mib:.1f} to {self.late_mib:.1f} MiB"
        return f"{self.role} {memory}, {self.early_files:.0f} to {self.late_files:.0f} open files"


class Levels:
    def __init__(self, pid):
        self._processor = psutil.Process(pid)
        self._samples = defaultdict(list)

    def sample(self):
        with contextlib.suppress(psutil.Error):
            self._add("processor", self._processor)
            for child in self._processor.children():
                self._add("worker" if is_worker(child) else "guard", child)

    def summary(self):
        """The processor, and whatever it kept for at least half of the time."""
        enough = max(4, len(self._samples["processor", self._processor]) / 2)
        levels = []
        for (role, _), samples in self._samples.items():
            if len(samples) >= enough:
                quarter = len(samples) // 4
                early, late = samples[quarter : 2 * quarter], samples[-quarter:]
                medians = [median(s[i] for s in part) for i in (0, 1) for part in (early, late)]
                levels.append(Level(role, *medians))
        return levels

    def _add(self, role, process):
        # The system drops and rereads the pages of files as it likes. Only Linux counts them apart.
        memory = process.memory_info()
        sample = (memory.rss - getattr(memory, "shared", 0)) / _MIB, process.num_fds()
        self._samples[role, process].append(sample)
