"""Writes saved results into the manual's page, the page of further results and the README.

Each page decides the layout. What stands between a comment such as `<!-- figures: add add-bulk -->`
and the next `<!-- end -->` is replaced, here with a table of those two scenarios.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.harness.figures import Figure
from benchmarks.harness.processes import BenchmarkError
from benchmarks.reporting import tables
from benchmarks.reporting.results import Results

PAGES = "docs/performance.md", "benchmarks/results.md"
CHART, README = "docs/performance.svg", "README.md"
NOISE = 0.15
# The scenarios in the README's columns of figures, and the systems in its rows.
README_COLUMNS = ("shared-async", "writing", "failing", "drain-8")
README_ROWS = ("queued", "PGQueuer", "Celery", "DBOS", "Procrastinate")
_BLOCK = re.compile(r"(<!-- (figures|peer-wins|conditions):? ?([^>]*?) -->).*?(<!-- end -->)", re.S)


def publish(results: Results, root: Path) -> None:
    """Rewrite all the files, or none. A figure that has no result is left out."""
    shown = scenarios_in(root)
    texts = {name: _fill_page((root / name).read_text(), shown, results) for name in PAGES}
    texts[README] = _fill_readme((root / README).read_text(), results)
    for name, text in texts.items():
        (root / name).write_text(text)


def scenarios_in(root: Path) -> list[str]:
    """List the scenarios that the pages show."""
    blocks = (block for page in PAGES for block in _BLOCK.finditer((root / page).read_text()))
    return [name for block in blocks for name in block[3].split()]


def _fill_page(page: str, shown: Sequence[str], results: Results) -> str:
    if any(figure.reference and figure.reference.earlier for figure in results.figures(shown)):
        raise BenchmarkError("some results are from a run with --no-peers; run those with peers")

    def fill(block: re.Match[str]) -> str:
        opening, kind, names, closing = block.groups()
        if kind == "figures":
            body = tables.markdown(results.figures(names.split()))
        elif kind == "peer-wins":
            body = _peer_wins(results.figures(shown))
        else:
            body = _conditions(results.conditions(shown))
        return f"{opening}\n\n{body}\n\n{closing}"

    return _BLOCK.sub(fill, page)


def _peer_wins(figures: Sequence[Figure]) -> str:
    lines = []
    for figure in figures:
        if figure.ratio and figure.reference and (peer := figure.reference.peer):
            more_is_better = figure.unit.endswith("/s")
            if 1 / figure.ratio > 1 + NOISE if more_is_better else figure.ratio > 1 + NOISE:
                lines.append(f"- {figure.name}: {peer}")
    return "\n".join(lines) or "- None."


def _conditions(conditions: Mapping[str, Sequence[str]]) -> str:
    known = {name: " or ".join(values) for name, values in conditions.items()}
    machine = f"{known.pop('Hardware')}, {known.pop('System')}"
    versions = ", ".join(f"{name} {version}" for name, version in known.items())
    return f"- Machine: {machine}, shared by the database and the queue.\n- Versions: {versions}."


def _fill_readme(readme: str, results: Results) -> str:
    for system in README_ROWS:
        cells = " | ".join(_headline(results, scenario, system) for scenario in README_COLUMNS)
        row = rf"^\| {system} \|([^|\n]*\|){{{len(README_COLUMNS)}}}"
        readme, found = re.subn(row, f"| {system} | {cells} |", readme, flags=re.MULTILINE)
        if found != 1:
            raise BenchmarkError(f"{README} should have one table row that starts with {system}")
    return readme


def _headline(results: Results, scenario: str, system: str) -> str:
    for figure in results.figures([scenario]):
        for reading in filter(None, (figure.ours, figure.reference)):
            if reading.value and system in (reading.label, reading.peer):
                return tables.number(reading.value)
    return "not run"
