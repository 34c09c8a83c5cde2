"""The hardware and versions that figures were measured with."""

import platform
import re
import sqlite3
from collections.abc import Iterable
from pathlib import Path

import psutil

from benchmarks.harness import processes
from benchmarks.harness.systems import System


def describe(systems: Iterable[System]) -> dict[str, str]:
    memory = psutil.virtual_memory().total / 2**30
    return {
        "Hardware": f"{psutil.cpu_count()} cores of {_processor()}, {memory:.0f} GiB",
        "System": f"{platform.system()} {platform.machine()}",
        "Python": platform.python_version(),
        "SQLite": sqlite3.sqlite_version,
        **{system.name: system.version() for system in systems},
    }


def _processor() -> str:
    if platform.system() == "Darwin":
        return processes.run(["sysctl", "-n", "machdep.cpu.brand_string"]).strip()
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else platform.machine()
