"""Running scenarios one after another, and saving each as it ends."""

import compileall
import contextlib
import functools
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import environments
from benchmarks.harness.bench import Bench
from benchmarks.harness.processes import STATE
from benchmarks.harness.scenario import Scenario
from benchmarks.harness.systems import DBOS, HUEY, OBAN, PGQUEUER, PROCRASTINATE, QUEUED, Peer
from benchmarks.reporting import machine
from benchmarks.reporting.results import Results
from tests.support.mysql import MariaDB, MySQL
from tests.support.postgres import Postgres


def install_peers(oban_python: str | None) -> list[Peer]:
    peers = [PGQUEUER, PROCRASTINATE, HUEY, DBOS]
    for peer in peers:
        peer.install()
    if python := oban_python or environments.find_python(OBAN.package, minor=12):
        OBAN.install(python)
        return [*peers, OBAN]
    print("Leaving Oban out: it needs Python 3.12 or later; see --oban-python.", file=sys.stderr)
    return peers


def run_suite(
    scenarios: Sequence[Scenario],
    peers: Sequence[Peer],
    runs: int,
    scale: float,
    against: Sequence[Path],
    rows: Sequence[str],
) -> list[str]:
    """Return the names of those that failed."""
    results, failed = Results(scale), []
    conditions = machine.describe([QUEUED, *peers]) | {"Runs per median": str(runs)}
    STATE.mkdir(exist_ok=True)
    # As pip did for the peers: Python may have been told not to save bytecode itself.
    compileall.compile_dir(STATE.parent / "queued", quiet=1)
    with contextlib.ExitStack() as stack:
        # Not the system's temporary folder, which may be in memory, where a sync costs nothing.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="run-", dir=STATE)))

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

        for scenario in scenarios:
            print(f"{scenario.name}: {scenario.summary}", file=sys.stderr)
            start, medians = time.monotonic(), results.peer_medians(scenario.name)
            peer_names = [peer.name for peer in peers]
            bench = Bench(
                runs, scale, peer_names, medians, scratch, server, mysql_server, against, rows
            )
            try:
                with bench.cleanup:
                    figures = list(scenario.measure(bench))
            except Exception:
                traceback.print_exc()
                figures = []  # so that no older result stands in for this one
                failed.append(scenario.name)
            results.save(scenario.name, figures, medians, conditions)
            print(f"  {scenario.name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return failed
