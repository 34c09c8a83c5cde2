"""Running scenarios one after another, and saving each as it ends."""

import compileall
import contextlib
import functools
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.bench import Bench
from benchmarks.harness.figures import Figure
from benchmarks.harness.processes import ROOT, BenchmarkError
from benchmarks.harness.scenario import Scenario
from benchmarks.harness.systems import PEERS, QUEUED, Peer
from benchmarks.reporting import machine
from benchmarks.reporting.results import Results
from tests.support.mysql import MariaDB, MySQL
from tests.support.postgres import Postgres

GRACE_SECONDS = 60  # added to twice a scenario's usual time, to make its limit


@dataclass(frozen=True)
class Options:
    runs: int | None = None  # None: as many as each scenario asks for
    scale: float = 1
    time_limits: bool = True
    against: Sequence[Path] = ()
    rows: Sequence[str] = ()


class TookTooLong(BaseException):
    """A scenario has passed its time limit. Like Ctrl-C, it gets past `except Exception`."""


def install_peers() -> list[Peer]:
    """Return the peers that are installed, or that could be."""
    installed = []
    for peer in PEERS:
        try:
            peer.install()
        except BenchmarkError as error:
            print(f"Leaving {peer.name} out: {error}", file=sys.stderr)
        else:
            installed.append(peer)
    return installed


def run_suite(
    scenarios: Sequence[Scenario], peers: Sequence[Peer], results: Results, options: Options
) -> None:
    conditions = machine.describe([QUEUED, *peers])
    # As pip did for the peers: Python may have been told not to save bytecode itself.
    compileall.compile_dir(ROOT / "queued", quiet=1)
    with contextlib.ExitStack() as stack:
        # Not the system's temporary folder, which may be in memory, where a sync costs nothing.
        scratch = tempfile.TemporaryDirectory(prefix="run-", dir=results.path.parent)
        folder = Path(stack.enter_context(scratch))

        @functools.cache
        def server() -> Postgres:
            started = stack.enter_context(Postgres(fsync="on", synchronous_commit="on"))
            conditions["PostgreSQL"] = started.sql("SHOW server_version")[0][0].split()[0]
            return started

        @functools.cache
        def mysql_server(kind: type[MariaDB | MySQL]) -> MariaDB | MySQL:
            # InnoDB bypasses the system's cache, which PostgreSQL has besides its own.
            started = stack.enter_context(kind(durable=True, innodb_buffer_pool_size="2G"))
            conditions[kind.__name__] = started.sql("SELECT version()")[0][0].split("-")[0]
            return started

        began = time.monotonic()
        for done, scenario in enumerate(scenarios, 1):
            print(f"{scenario.name}: {scenario.summary}", file=sys.stderr)
            start = time.monotonic()
            bench = Bench(
                runs=options.runs or scenario.runs,
                scale=options.scale,
                peers=[peer.name for peer in peers],
                peer_medians=results.peer_medians(scenario.name),
                scratch=folder,
                server=server,
                mysql_server=mysql_server,
                against=options.against,
                rows=options.rows,
            )
            usual = scenario.seconds * max(1, options.scale) * max(1, bench.runs / scenario.runs)
            limit = 2 * usual + GRACE_SECONDS if options.time_limits else 0
            figures = _measure(scenario, bench, limit)
            results.save(scenario.name, figures, bench.failures, bench.peer_medians, conditions)
            now, left = time.monotonic(), sum(each.seconds for each in scenarios[done:])
            print(
                f"  {scenario.name} {'FAILED after' if bench.failures else 'took'}"
                f" {now - start:.0f} s. {(now - began) / 60:.1f} minutes have passed;"
                f" at full size, about {left / 60:.0f} remain.",
                file=sys.stderr,
            )


def _measure(scenario: Scenario, bench: Bench, limit: float) -> list[Figure]:
    """Return the figures that it gave before any failure, which is noted in `bench.failures`."""
    figures = []
    try:
        with _time_limit(limit), bench.cleanup:
            for figure in scenario.measure(bench):
                figures.append(figure)
    except (Exception, TookTooLong) as error:
        traceback.print_exc()
        bench.failures.append(f"{error!r:.200}")
    return figures


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Interrupt the block after that time, unless it is 0, and again if its cleaning up hangs."""

    def interrupt(*_: object) -> None:
        raise TookTooLong(f"stopped after {seconds:.0f} s; see --no-time-limits")

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, 30)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
