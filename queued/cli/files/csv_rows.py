"""Reads CSV rows as objects whose values stay text."""

import csv
from collections.abc import Iterator
from typing import Any

from queued.cli.files.csv_layout import (
    FooterCheck,
    Layout,
    Row,
    check_header,
    find_dialect,
    is_empty,
    names_in,
)
from queued.cli.files.source import Source
from queued.model.values import MAX_JSON_BYTES


def read_csv(source: Source, layout: Layout) -> Iterator[tuple[int, Any]]:
    """Yield each row, with the line on which it starts."""
    csv.field_size_limit(MAX_JSON_BYTES)
    delimiter, spaced, sample = find_dialect(source, layout)
    rows = _rows(source, delimiter, spaced)
    names = layout.columns
    if not names:
        if not (header := next(rows, None)):
            return
        check_header(source, header, sample[1:], layout)
        names = names_in(header)
        sample = sample[1:]
    named = [(place, name) for place, name in enumerate(names) if name]
    # Some programs end the header, or every other row, with a delimiter.
    widths = {len(names), named[-1][0] + 1}
    if sample and all(row.cells[len(names) :] == [""] for row in sample):
        widths = {len(names) + 1}
    footer = FooterCheck(source)
    for row in rows:
        if len(row.cells) not in widths:
            raise source.error_at(row.line, _wrong_width(row, names, delimiter))
        if not layout.columns:
            _check_against_header(source, row, names, layout)
        if not layout.as_is:
            footer.see(row)
        yield row.line, {name: row.cells[place] for place, name in named}
    footer.end()


def _rows(source: Source, delimiter: str, spaced: bool) -> Iterator[Row]:
    reader = csv.reader(_lines(source), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = source.line
    follows_gap = False
    try:
        for cells in reader:
            if not (is_gap := is_empty(cells)):
                yield Row(line, cells, follows_gap)
            follows_gap = is_gap
            line = source.line
    except csv.Error as error:
        problem = 'a quote is not closed, or text follows it; write a quote in a cell as ""'
        if "limit" in str(error):
            problem = "a quote is not closed, or a cell is larger than the limit of 8 MiB"
        raise source.error_at(line, problem) from None


def _lines(source: Source) -> Iterator[str]:
    while line := source.piece():
        while not line.endswith(("\n", "\r")) and (more := source.piece()):
            line += more
            if len(line) > MAX_JSON_BYTES:
                raise source.error_at(source.line, "the row is larger than the limit of 8 MiB")
        yield line


def _wrong_width(row: Row, names: list[str], delimiter: str) -> str:
    remedy = "give it a cell for each, or remove it"
    if len(row.cells) > len(names):
        remedy = f"put a cell that holds {delimiter!r} in double quotes, or give --delimiter"
        if len(names) == 1:
            remedy += ", or if the header is further down, --skip-lines"
    cells = "1 cell" if len(row.cells) == 1 else f"{len(row.cells)} cells"
    columns = "is 1 column" if len(names) == 1 else f"are {len(names)} columns"
    return f"the row has {cells}, but there {columns}; {remedy}"


def _check_against_header(source: Source, row: Row, names: list[str], layout: Layout) -> None:
    if names[-1] in row.cells[-1] and names_in(row) == names and not layout.as_is:
        raise source.error_at(
            row.line,
            "the header is repeated; remove it, or if it is data, give --as-is",
        )
    if "" in names:
        for number, (name, cell) in enumerate(zip(names, row.cells, strict=False), 1):
            if not name and not is_empty([cell]):
                raise source.error_at(
                    row.line,
                    f"column {number} has a value but no name; if the header is further down, "
                    "give --skip-lines, or else name the columns with --skip-lines 1 --columns",
                )
