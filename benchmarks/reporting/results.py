"""The latest results of each scenario, in one JSON file."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from datetime import date
from typing import Any

from benchmarks.harness.contest import Median
from benchmarks.harness.figures import Figure
from benchmarks.harness.processes import STATE


class Results:
    def __init__(self, scale: float) -> None:
        # A trial at a small size must not replace the real figures.
        self.path = STATE / ("results.json" if scale == 1 else f"results-at-{scale:g}.json")

    def read(self) -> dict[str, Any]:
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def figures(self, scenarios: Iterable[str]) -> list[Figure]:
        saved = self.read()
        return [Figure.from_json(f) for s in scenarios if s in saved for f in saved[s]["figures"]]

    def peer_medians(self, scenario: str) -> dict[str, Median]:
        saved = self.read().get(scenario, {}).get("peers", [])
        return {median["label"]: Median(**median) for median in saved}

    def save(
        self,
        scenario: str,
        figures: Sequence[Figure],
        peer_medians: Mapping[str, Median],
        conditions: Mapping[str, str],
    ) -> None:
        entry = {
            "figures": [asdict(figure) for figure in figures],
            "peers": [asdict(median) for median in peer_medians.values()],
            "conditions": {**conditions, "Date": date.today().isoformat()},
        }
        self.path.write_text(json.dumps(self.read() | {scenario: entry}, indent=1))

    def conditions(self, scenarios: Iterable[str]) -> dict[str, list[str]]:
        """The hardware and versions. Scenarios that were run apart may differ in some."""
        saved = self.read()
        found: dict[str, list[str]] = {}
        for scenario in scenarios:
            for key, value in saved.get(scenario, {}).get("conditions", {}).items():
                if value not in found.setdefault(key, []):
                    found[key].append(value)
        return found
