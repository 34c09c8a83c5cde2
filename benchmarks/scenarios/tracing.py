"""The cost of tracing."""

import os
from collections.abc import Iterator
from dataclasses import replace
from unittest.mock import patch

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import inserted
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED
from benchmarks.harness.workload import Workload
from tests.support.otlp import Receiver

ORDER = 36


@scenario("tracing", seconds=7)
def traced(bench: Bench) -> Iterator[Figure]:
    """No-op tasks with every trial exported to a local OTLP receiver, against tracing off."""
    workload = Workload(bench.size(20_000), 10)
    fixture = inserted(bench.sqlite, workload)
    with Receiver(keeps_spans=False) as receiver, patch.dict(os.environ, receiver.env):
        standings = bench.compare(
            draining("on", fixture, workload, replace(QUEUED, settings="tracing = true")),
            draining("no tracing", fixture, workload),
        )
    rates = standings.best("on"), standings.best("no tracing")
    yield Figure("No-op tasks with tracing, SQLite", "tasks/s", *rates, control=True)
