"""Finds a CSV file's delimiter and header. A file that can be read in two ways is refused."""

import csv
import re
from collections import Counter
from typing import NamedTuple

from queued.cli.files.source import BLANKS, Source

_DELIMITERS = ",;\t|"
_TAKE_AS_IS = "if it is data, give --as-is"
_SAMPLE_SIZE = 64 * 1024
_SAMPLE_ROWS = 50
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
# A number, a date or an e-mail address.
_LOOKS_LIKE_DATA = re.compile(r"[-+]?\d[\d.,:/ TZ+-]*|[^\s@]+@[\w-]+\.[\w.-]+")
_UNIT = re.compile(r"\(.{1,12}\)|\[[^\d\"]{1,12}\]|[-%$€£]")
_AMOUNT = re.compile(r"\W{0,3}\d[\d.,' \xa0]*\W{0,3}")
_TOTAL = re.compile(
    r"((grand |sub-?)?totals?|totale|totaal|sum|summe|gesamt|average)"
    r"( ?\(.*\)| général| result)? ?:?",
    re.IGNORECASE,
)
_NOTE = re.compile(
    r"(data )?(sources?|notes?|quelle|totals?|count)( \w+)? ?:|[*#†]+ |©|copyright "
    r"|(report )?(generated|exported|printed|downloaded|last updated)(:| (on|at|by|from|\d))"
    r"|page \d+ of |end of (report|file|data)|\(?\d+ (rows?|records?)\b",
    re.IGNORECASE,
)
_FOOTER_START = re.compile(f"{_TOTAL.pattern}|{_NOTE.pattern}", re.IGNORECASE)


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
    # Whether an empty row is above it.
    follows_gap: bool = False


def is_empty(cells: list[str]) -> bool:
    return not "".join(cells).strip(BLANKS)


def names_in(header: Row) -> list[str]:
    return [cell.strip(BLANKS) for cell in header.cells]


def find_dialect(source: Source, layout: Layout) -> tuple[str, bool, list[Row]]:
    """Return the delimiter, whether spaces follow it, and the first rows as read that way."""
    given = layout.delimiter
    if hint := _EXCEL_HINT.fullmatch("".join(source.preview(1)[:1])):
        source.piece()
        given = given or hint[1]
    samples = {mark: _sample(source, mark, spaced=False) for mark in given or _DELIMITERS}
    # Typed by hand, as in `id, name`.
    spaced = {mark for mark, rows in samples.items() if rows and _is_spaced(rows[0])}
    samples |= {mark: _sample(source, mark, spaced=True) for mark in spaced}
    fitting = [mark for mark, rows in samples.items() if _is_table(rows)]
    if len(fitting) > 1:
        raise source.error_at(
            samples[fitting[0]][0].line,
            f"both {fitting[0]!r} and {fitting[1]!r} could be the delimiter; give --delimiter",
        )
    best = fitting[0] if fitting else max(samples, key=lambda mark: _evidence(samples[mark]))
    return best, best in spaced, samples[best]


def check_header(source: Source, header: Row, following: list[Row], layout: Layout) -> None:
    names = [name for name in names_in(header) if name]
    if not layout.as_is:
        if better := _header_below(header, following):
            one_column = "" if len(header.cells) > 1 else ", or if there is one column, --delimiter"
            raise source.error_at(
                header.line,
                f'"{names[0]:.40}" looks like a title; if the header is line {better.line}, give '
                f"--skip-lines {better.line - 1}. If not, give --as-is"
                f"{one_column}",
            )
        if data := next(filter(_LOOKS_LIKE_DATA.fullmatch, names), None):
            raise source.error_at(
                header.line,
                f'"{data:.40}" looks like data, not a column\'s name; name the columns with '
                "--columns, or confirm this header with --as-is",
            )
        if following and all(map(_UNIT.fullmatch, filter(None, names_in(following[0])))):
            raise source.error_at(
                following[0].line, f"this looks like a row of units; remove it, or {_TAKE_AS_IS}"
            )
    if any("\0" in name for name in names):
        raise source.error_at(header.line, "this is not text; give CSV or JSON, or --encoding")
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise source.error_at(
            header.line,
            f'{count} columns are named "{name:.40}"; rename them, or name all the columns with '
            f"--skip-lines {header.line} --columns",
        )


class FooterCheck:
    """Refuses totals and footnotes, which spreadsheets and reports put below their data."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._previous: Row | None = None
        # The first of the rows, since the last ordinary one, that do not look like data.
        self._suspect: tuple[Row, str] | None = None

    def see(self, row: Row) -> None:
        previous, self._previous = self._previous, row
        # In a file with an empty row after every row, an empty row sets nothing apart.
        is_set_apart = bool(previous and row.follows_gap and not previous.follows_gap)
        first = row.cells[0].strip(BLANKS)
        if first and not (is_set_apart or self._suspect or _FOOTER_START.match(first)):
            return
        filled = list(filter(None, names_in(row)))
        label = filled[0]
        is_sparse = len(filled) < len(row.cells)
        if _TOTAL.fullmatch(label) and (is_sparse or any(map(_AMOUNT.fullmatch, filled))):
            if label.lower().startswith("sub") and is_sparse:
                self._refuse(row, "a row of totals")
            self._suspect = self._suspect or (row, "a row of totals")
        elif _is_note(filled, len(row.cells), is_set_apart or bool(self._suspect)):
            self._suspect = self._suspect or (row, "a footnote")
        else:
            self._suspect = None

    def end(self) -> None:
        if self._suspect:
            self._refuse(*self._suspect)

    def _refuse(self, row: Row, what: str) -> None:
        label = next(filter(None, names_in(row)))
        raise self._source.error_at(
            row.line, f'"{label:.40}" looks like {what}; remove it, or {_TAKE_AS_IS}'
        )


def _is_note(filled: list[str], width: int, is_set_apart: bool) -> bool:
    """Tell whether a row with these values, among so many cells, reads like a remark."""
    is_sparse = len(filled) < width
    if _NOTE.match(filled[0]):
        return is_set_apart or is_sparse or width == 1
    is_prose = " " in filled[0] or filled[0].endswith(":")
    return is_set_apart and is_sparse and (is_prose or (width > 2 and len(filled) == 1))


def _sample(source: Source, delimiter: str, *, spaced: bool) -> list[Row]:
    lines = source.preview(_SAMPLE_SIZE)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced)
    rows = []
    line = source.line
    for cells in reader:
        if not is_empty(cells):
            rows.append(Row(line, cells))
        if len(rows) > _SAMPLE_ROWS:
            break
        line = source.line + reader.line_num
    is_cut = len(rows) > 1 and sum(map(len, lines)) >= _SAMPLE_SIZE
    return rows[:-1] if is_cut else rows


def _is_spaced(row: Row) -> bool:
    return len(row.cells) > 1 and all(cell.startswith(" ") for cell in row.cells[1:])


def _is_table(rows: list[Row]) -> bool:
    widths = {len(row.cells) for row in rows}
    return len(widths) == 1 and widths != {1}


def _evidence(rows: list[Row]) -> tuple[int, bool]:
    """Score a delimiter by how many rows it splits into the same number of cells.

    If it does not split the header, a few rows that it does split count for nothing.
    """
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    splits_first = bool(rows) and len(rows[0].cells) > 1
    alike = max(widths.values(), default=0)
    return (alike if splits_first or 3 * alike >= max(len(rows), 6) else 0, splits_first)


def _header_below(first: Row, following: list[Row]) -> Row | None:
    """Return the row that is more likely the header, if `first` seems to be a title."""

    def filled(row: Row) -> int:
        return sum(map(bool, names_in(row)))

    if len(following) < 2:
        return None
    fullest = max(following, key=filled)
    if any(map(_LOOKS_LIKE_DATA.fullmatch, names_in(fullest))):
        return None
    if filled(fullest) > filled(first):
        # Not a lone row with a stray delimiter: the rows below it are as wide.
        below = [len(row.cells) for row in following if row.line > fullest.line]
        return fullest if 2 * below.count(len(fullest.cells)) > len(below) else None
    is_set_apart = following[0].line > first.line + 1 and following[1].line == following[0].line + 1
    return fullest if filled(first) == 1 and is_set_apart else None
