"""Draws tables and styled text. On a terminal they fit its width; in a pipe nothing is cut."""

import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import click
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from queued.formatting import printable

STATUS_STYLES = {
    "Pending": "",
    "Processing": "cyan",
    "Complete": "green",
    "Error": "red",
    "Cancelled": "yellow",
}
_UNLIMITED = 1_000_000
_GAP = 2
_SHORTEST_MESSAGE = 20
_SHORTEST_NAME = 11

Cell = str | int | Text


class Column(NamedTuple):
    """Describes a table's column, and what happens to it on a narrow terminal."""

    title: str
    is_number: bool = False
    # Cut short on a narrow terminal, before any other column is.
    shrinks: bool = False
    # Left out on a narrow terminal, the last one first, before any name is cut short.
    is_optional: bool = False
    # Never cut short, like a number.
    is_exact: bool = False


def text(value: object, style: str = "", *, lines: bool = False) -> Text:
    """Return styled text that is escaped, and never read as markup."""
    return Text(printable(str(value), lines=lines), style=style)


def status_text(status: str) -> Text:
    return text(status, STATUS_STYLES[status])


def console() -> Console:
    return Console(width=None if sys.stdout.isatty() else _UNLIMITED, highlight=False, emoji=False)


def table(columns: Sequence[Column | str], rows: Iterable[Sequence[Cell]]) -> Table:
    """Build a table, leaving out the columns that are empty in every row."""
    heads = [Column(column) if isinstance(column, str) else column for column in columns]
    cells = [[cell if isinstance(cell, Text) else text(cell) for cell in row] for row in rows]
    used = [place for place in range(len(heads)) if any(row[place] for row in cells)]
    widths = {
        place: max(len(heads[place].title), *(row[place].cell_len for row in cells))
        for place in used
    }
    _narrow(widths, heads, console().width)
    drawn = Table(box=None, pad_edge=False)
    for place, width in widths.items():
        head = heads[place]
        drawn.add_column(
            head.title, justify="right" if head.is_number else "left", no_wrap=True, width=width
        )
    for row in cells:
        drawn.add_row(*(row[place] for place in widths))
    return drawn


def _narrow(widths: dict[int, int], heads: list[Column], room: int) -> None:
    """Drop and shorten columns in `widths` until the table fits in `room`.

    rich would take as much from an id as from a message, and an id cut short is useless.
    """

    def excess() -> int:
        return sum(widths.values()) + _GAP * (len(widths) - 1) - room

    def shorten(places: list[int], least: int) -> None:
        while places and excess() > 0:
            widest = max(places, key=widths.__getitem__)
            if widths[widest] <= least:
                break
            widths[widest] -= 1

    messages = [place for place in widths if heads[place].shrinks]
    spare_width = sum(max(0, widths[place] - _SHORTEST_MESSAGE) for place in messages)
    for place in reversed(list(widths)):
        if heads[place].is_optional and excess() > spare_width:
            del widths[place]
    shorten(messages, _SHORTEST_MESSAGE)
    shorten([p for p in widths if not (heads[p].is_number or heads[p].is_exact)], _SHORTEST_NAME)


def draw(*parts: RenderableType) -> None:
    output = console()
    with output.capture() as captured:
        for part in parts:
            # The terminal wraps long lines itself, so a command in one can still be copied.
            output.print(part, soft_wrap=isinstance(part, Text))
    lines = captured.get().removesuffix("\n").split("\n")
    click.echo("\n".join(line.rstrip() for line in lines))
