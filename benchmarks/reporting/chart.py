"""The chart for the docs: a panel of bars for each title that figures name."""

import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import environments, processes
from benchmarks.harness.figures import Figure
from benchmarks.reporting.tables import rounded


def install() -> Path:
    """Return a Python that has matplotlib."""
    return environments.install("chart", ["matplotlib"]) / "python"


def write_chart(figures: Sequence[Figure], path: Path) -> None:
    panels: dict[str, dict[str, float]] = {}
    for figure in figures:
        if figure.chart:
            bars = panels.setdefault(f"{figure.chart} ({figure.unit})", {})
            for reading in (figure.ours, figure.reference):
                if reading and reading.value is not None:
                    bars[reading.label] = rounded(reading.value)
    if panels:
        processes.run([install(), "-m", "benchmarks.reporting.plot", json.dumps(panels), path])
