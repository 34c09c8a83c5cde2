"""Reads CSV rows as objects whose values stay text. A file with two readings is refused."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from queued.cli.files.source import BLANKS, Source
from queued.formatting import counted
from queued.payloads.values import MAX_JSON_BYTES

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 50
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
# A number, a date or an e-mail address.
_DATA = re.compile(r"[-+]?\d[\d.,:/ TZ+-]*|[^\s@]+@[\w-]+\.[\w.-]+")
_UNIT = re.compile(r"\(.{1,12}\)|\[[^\d\"]{1,12}\]|[-%$€£]")
_FOOTER = re.compile(r"(grand |sub-?)?totals?( ?\(.*\))?:?|(sources?:|notes?:|\* ).*", re.I)
_SKIP_LINES = "if the header is further down, give --skip-lines"
_AS_IS = "remove it, or if it is data, give --as-is"


class Layout(NamedTuple):
    """Holds what the user said about the file. Each option turns off the checks that it answers."""

    delimiter: str | None = None
    columns: list[str] | None = None
    # The first row is the header and all others are data, whatever they look like.
    as_is: bool = False


class Row(NamedTuple):
    """Holds a row's cells, and the line on which it starts."""

    line: int
    cells: list[str]
    # How many empty rows are above it.
    gap: int

    @property
    def stripped(self) -> list[str]:
        return [cell.strip(BLANKS) for cell in self.cells]


def read_csv(source: Source, layout: Layout) -> Iterator[tuple[int, Any]]:
    """Yield each row, with the line on which it starts."""
    csv.field_size_limit(MAX_JSON_BYTES)
    delimiter = _find_delimiter(source, layout.delimiter)
    if not (sample := _sample(source, delimiter, spaced=False)):
        return
    # Typed by hand, as in `id, name`.
    spaced = {cell[:1] for cell in sample[0].cells[1:]} == {" "}
    sample = _sample(source, delimiter, spaced=spaced)
    reader = csv.reader(source.lines(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    rows = _rows(source, reader)
    if not (names := layout.columns):
        names = next(rows).stripped
        _check_header(source, sample, as_is=layout.as_is)
        del sample[0]
    named = [(place, name) for place, name in enumerate(names) if name]
    # Some programs end the header, or every other row, with a delimiter.
    widths = {len(names), named[-1][0] + 1}
    if sample and all(row.cells[len(names) :] == [""] for row in sample):
        widths = {len(names) + 1}
    for row in rows if layout.as_is else _refusing_remarks(source, rows, names):
        if len(row.cells) not in widths:
            raise source.error_at(
                row.line,
                f"the row has {counted(len(row.cells), 'cell')}, not {len(names)}; put a cell that "
                f"holds {delimiter!r} in double quotes, or give --delimiter, or {_SKIP_LINES}",
            )
        if "" in names and not layout.columns:
            _check_unnamed_columns(source, row, names)
        yield row.line, {name: row.cells[place] for place, name in named}


def _rows(source: Source, reader: Any) -> Iterator[Row]:
    """Yield the rows of a `csv.reader` that are not empty."""
    line = first_line = source.line
    gap = 0
    try:
        for cells in reader:
            if "".join(cells).strip(BLANKS):
                yield Row(line, cells, gap)
                gap = 0
            else:
                gap += 1
            line = first_line + reader.line_num
    except csv.Error:
        raise source.error_at(
            line,
            'a quote is not closed within 8 MiB, or text follows it; write one in a cell as ""',
        ) from None


def _sample(source: Source, delimiter: str, *, spaced: bool) -> list[Row]:
    """Return the first rows without consuming them."""
    reader = csv.reader(source.preview(), delimiter=delimiter, skipinitialspace=spaced)
    return list(islice(_rows(source, reader), _SAMPLE_ROWS))


def _find_delimiter(source: Source, given: str | None) -> str:
    """Return the delimiter that gives all of the first rows one width, else the commonest.

    `csv.Sniffer` would pick one of two that fit, and fails on a single column.
    """
    if hint := _EXCEL_HINT.fullmatch("".join(source.preview()[:1])):
        source.piece()
        given = given or hint[1]
    widths = {
        mark: [len(row.cells) for row in _sample(source, mark, spaced=True)]
        for mark in given or _DELIMITERS
    }
    best = [mark for mark, each in widths.items() if len(set(each)) == 1 and each[0] > 1]
    if not best:
        # The header counts twice. A mark in just one other row is a part of a value.
        split = {mark: sum(n > 1 for n in each[:1] + each) for mark, each in widths.items()}
        best = [mark for mark, count in split.items() if count == max(2, *split.values())]
    if len(best) > 1:
        problem = f"both {best[0]!r} and {best[1]!r} could be the delimiter; give --delimiter"
        raise source.error_at(source.line, problem)
    return best[0] if best else given or ","


def _check_header(source: Source, sample: list[Row], *, as_is: bool) -> None:
    header = sample[0]
    names = list(filter(None, header.stripped))
    if any("\0" in name for name in names):
        raise source.not_text(header.line)
    if not as_is and len(sample) > 2 and _is_title(*sample[:3]):
        raise source.error_at(
            header.line, f'"{names[0]:.40}" looks like a title; {_SKIP_LINES}. If not, give --as-is'
        )
    if not as_is and (data := next(filter(_DATA.fullmatch, names), None)):
        raise source.error_at(
            header.line,
            f'"{data:.40}" looks like data, not a column\'s name; name the columns with '
            f"--columns, or confirm this header with --as-is, or {_SKIP_LINES}",
        )
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise source.error_at(
            header.line,
            f'{count} columns are named "{name:.40}"; rename them, or name all the columns with '
            f"--skip-lines {header.line} --columns",
        )


def _is_title(first: Row, second: Row, third: Row) -> bool:
    """Tell whether an empty row sets the first row apart from one that could be the header."""
    could_be_header = all(name and not _DATA.fullmatch(name) for name in second.stripped)
    has_data_below = len(first.cells) == 1 or any(map(_DATA.fullmatch, third.stripped))
    return second.gap > third.gap and could_be_header and has_data_below


def _check_unnamed_columns(source: Source, row: Row, names: list[str]) -> None:
    for number, (name, cell) in enumerate(zip(names, row.stripped, strict=False), 1):
        if cell and not name:
            raise source.error_at(
                row.line,
                f"column {number} has a value but no name; {_SKIP_LINES}, "
                "or else name the columns with --skip-lines 1 --columns",
            )


def _refusing_remarks(source: Source, rows: Iterator[Row], names: list[str]) -> Iterator[Row]:
    """Pass the rows on, but refuse units above them, a repeated header, or a footer below them."""
    previous: Row | None = None
    footer: Row | None = None
    for row in rows:
        cells = row.stripped
        values = list(filter(None, cells))
        if cells == names:
            raise source.error_at(row.line, f"the header is repeated; {_AS_IS}")
        if not previous and all(map(_UNIT.fullmatch, values)):
            raise source.error_at(row.line, f"this looks like a row of units; {_AS_IS}")
        is_set_apart = footer or (previous and row.gap > previous.gap)
        is_remark = len(values) < len(cells) and (len(values) == 1 or " " in values[0])
        is_footer = _FOOTER.fullmatch(values[0]) or (is_set_apart and is_remark)
        footer = (footer or row) if is_footer else None
        if footer and values[0].lower().startswith("subtotal"):
            break
        previous = row
        yield row
    if footer:
        raise source.error_at(footer.line, f"this looks like totals or a footnote; {_AS_IS}")
