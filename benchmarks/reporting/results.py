"""The latest results of each scenario, in one JSON file."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.harness.contest import Median
from benchmarks.harness.figures import Figure


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(exist_ok=True)

    def read(self) -> dict[str, Any]:
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def figures(self, scenarios: Iterable[str]) -> list[Figure]:
        saved = self.read()
        return [Figure.from_json(f) for s in scenarios if s in saved for f in saved[s]["figures"]]

    def incomplete(self, scenarios: Iterable[str]) -> dict[str, str]:
        """Return what went wrong in each of those that failed or were not run."""
        saved = self.read()
        failures = {s: saved[s]["failures"] if s in saved else ["not run"] for s in scenarios}
        return {scenario: "; ".join(found) for scenario, found in failures.items() if found}

    def set_aside(self) -> None:
        """Start afresh, so that no older result passes for one of the run that follows."""
        if self.path.exists():
            self.path.replace(self.path.with_suffix(".previous.json"))

    def peer_medians(self, scenario: str) -> dict[str, Median]:
        saved = self.read().get(scenario, {}).get("peers", [])
        return {median["label"]: Median(**median) for median in saved}

    def save(
        self,
        scenario: str,
        figures: Sequence[Figure],
        failures: Sequence[str],
        peer_medians: Mapping[str, Median],
        conditions: Mapping[str, str],
    ) -> None:
        entry = {
            "figures": [asdict(figure) for figure in figures],
            "failures": failures,
            "peers": [asdict(median) for median in peer_medians.values()],
            "conditions": conditions,
        }
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(self.read() | {scenario: entry}, indent=1))
        draft.replace(self.path)  # An interruption cannot leave half a file.

    def conditions(self, scenarios: Iterable[str]) -> dict[str, list[str]]:
        """The hardware and versions. Scenarios that were run apart may differ in some."""
        saved = self.read()
        found: dict[str, list[str]] = {}
        for scenario in scenarios:
            for key, value in saved.get(scenario, {}).get("conditions", {}).items():
                if value not in found.setdefault(key, []):
                    found[key].append(value)
        return found
