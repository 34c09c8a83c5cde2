"""Figures as a table, for the terminal or in Markdown."""

import sys
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.harness.figures import Figure

HEADINGS = ["Figure", "queued", "Reference", "Ratio", "Target", "Result"]
VERDICTS = {True: "met", False: "missed", None: ""}
COLOURS = {True: "green", False: "bold red", None: ""}
EARLIER = "† Saved from an earlier run, so the ratio is only a guide."


def print_table(figures: Sequence[Figure]) -> None:
    table = Table(*HEADINGS, box=box.SIMPLE_HEAD, caption=_footnote(figures))
    for figure in figures:
        *cells, verdict = _cells(figure)
        table.add_row(*(c.replace("`", "") for c in cells), Text(verdict, COLOURS[figure.met]))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def markdown(figures: Sequence[Figure], conditions: Mapping[str, Sequence[str]]) -> str:
    """The table for the manual, which gives no targets."""
    rows = [HEADINGS[:4], ["---", "--:", "---", "--:"], *(_cells(each)[:4] for each in figures)]
    parts = [
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        _footnote(figures),
        "\n".join(f"- {key}: {'; '.join(values)}" for key, values in conditions.items()),
    ]
    return "\n\n".join(part for part in parts if part)


def _footnote(figures: Sequence[Figure]) -> str:
    return EARLIER if any(figure.reference.earlier for figure in figures) else ""


def _cells(figure: Figure) -> list[str]:
    reference, target = figure.reference, ""
    if figure.at_least is not None:
        target = f"≥ {figure.at_least:g}"
    elif figure.at_most is not None:
        target = f"≤ {figure.at_most:g}"
    return [
        figure.name,
        _amount(figure.ours.value, figure.unit),
        f"{_amount(reference.value, figure.unit)}{'†' * reference.earlier} ({reference.label})",
        "" if figure.ratio is None else _number(figure.ratio),
        target,
        VERDICTS[figure.met],
    ]


def _amount(value: float | None, unit: str) -> str:
    return "not run" if value is None else f"{_number(value)} {unit}".replace(" %", "%")


def _number(value: float) -> str:
    """Two significant digits, which is all that the noise allows."""
    return f"{float(f'{value:.2g}'):,g}" if value < 1000 else f"{float(f'{value:.2g}'):,.0f}"
