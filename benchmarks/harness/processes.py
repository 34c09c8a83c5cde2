"""Running other programs, in the same environment whoever starts the benchmarks."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
STATE = ROOT / ".bench"

Command = Sequence[str | Path]


class BenchmarkError(Exception):
    """A run broke, or broke a promise, so it has no figure."""


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    # PYTHONDONTWRITEBYTECODE, for one, would have a checkout compile itself at every start.
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "QUEUED_"))}
    return {**kept, "PYTHONPATH": str(ROOT), **(extra or {})}


def run(command: Command, env: Mapping[str, str] | None = None) -> str:
    """Run to the end and return what it printed."""
    done = subprocess.run(
        command, env=environment(env), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        words = shlex.join(map(str, command))
        raise BenchmarkError(f"{words} exited with {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stdout


def milliseconds(command: Command, expect: str = "") -> float:
    """How long a command takes, provided that it prints `expect` on either stream."""
    start = time.monotonic()
    done = subprocess.run(
        command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    elapsed = time.monotonic() - start
    if done.returncode or expect not in done.stdout:
        raise BenchmarkError(
            f"{shlex.join(map(str, command))} should print {expect!r} and exit with 0; "
            f"it exited with {done.returncode}:\n{done.stdout[-3000:]}"
        )
    return elapsed * 1000


@dataclass
class Daemon:
    process: subprocess.Popen[bytes]
    log: Path

    def error(self, what: str) -> BenchmarkError:
        return BenchmarkError(f"{what}. The log ends:\n{self.log.read_text()[-3000:]}")

    def check_alive(self) -> None:
        if self.process.poll() is not None:
            raise self.error(f"The daemon exited early, with {self.process.returncode}")

    def stop(self) -> None:
        """Ask it to finish what it has started, and expect a clean exit."""
        self.process.terminate()
        if self.process.wait(timeout=60):
            raise self.error(f"The daemon answered SIGTERM with status {self.process.returncode}")


@contextlib.contextmanager
def daemon(command: Command, log: Path, env: Mapping[str, str]) -> Iterator[Daemon]:
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            env=environment(env),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield Daemon(process, log)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
