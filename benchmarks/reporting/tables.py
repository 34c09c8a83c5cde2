"""Figures as a table, for the terminal or in Markdown."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.harness.figures import Figure

HEADINGS = ["Figure", "Runs", "queued", "Compared with", "Ratio"]
VERDICTS = {True: "met", False: "missed", None: ""}
COLOURS = {True: "green", False: "bold red", None: ""}
EARLIER = "† Saved from an earlier run, so the ratio is only a guide."


def print_table(figures: Sequence[Figure]) -> None:
    earlier = any(figure.reference and figure.reference.earlier for figure in figures)
    table = Table(*HEADINGS, "Target", "Result", box=box.SIMPLE_HEAD, caption=EARLIER * earlier)
    for figure in figures:
        cells = [cell.replace("`", "") for cell in _cells(figure, with_reference_value=True)]
        table.add_row(*cells, _target(figure), Text(VERDICTS[figure.met], COLOURS[figure.met]))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def markdown(figures: Sequence[Figure]) -> str:
    """Return the table for the manual, which gives each figure once, and no targets."""
    rows, previous = [HEADINGS, ["---", "--:", "--:", "---", "--:"]], None
    for figure in figures:
        if figure.ours.value is None or (figure.reference and figure.reference.value is None):
            continue
        cells = _cells(figure, with_reference_value=not figure.control)
        if previous == (figure.name, figure.ours):
            cells[:3] = "", "", ""
        rows.append(cells)
        previous = figure.name, figure.ours
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def rounded(value: float) -> float:
    """Round to two significant digits, which is all that the noise allows."""
    return float(f"{value:.2g}")


def number(value: float) -> str:
    return f"{rounded(value):,g}" if value < 1000 else f"{rounded(value):,.0f}"


def _cells(figure: Figure, with_reference_value: bool) -> list[str]:
    compared = ""
    if reference := figure.reference:
        compared = reference.label
        if with_reference_value:
            compared += f": {_amount(reference.value, figure.unit)}{'†' * reference.earlier}"
    return [
        figure.name,
        str(figure.ours.runs),
        _amount(figure.ours.value, figure.unit),
        compared,
        "" if figure.ratio is None else number(figure.ratio),
    ]


def _target(figure: Figure) -> str:
    if figure.at_least is not None:
        return f"≥ {figure.at_least:g}"
    return "" if figure.at_most is None else f"≤ {figure.at_most:g}"


def _amount(value: float | None, unit: str) -> str:
    return "not run" if value is None else f"{number(value)} {unit}".replace(" %", "%")
