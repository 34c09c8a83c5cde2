"""The chart for the docs: a panel of bars for each title that figures name."""

import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import environments, processes
from benchmarks.harness.figures import Figure


def write_chart(figures: Sequence[Figure], path: Path) -> bool:
    """False if no figure belongs in it."""
    panels: dict[str, dict[str, float]] = {}
    for figure in figures:
        if figure.chart:
            bars = panels.setdefault(f"{figure.chart} ({figure.unit})", {})
            for reading in (figure.ours, figure.reference):
                if reading.value is not None:
                    bars[reading.label] = reading.value
    if panels:
        python = environments.install("chart", ["matplotlib"]) / "python"
        processes.run([python, "-m", "benchmarks.reporting.plot", json.dumps(panels), path])
    return bool(panels)
