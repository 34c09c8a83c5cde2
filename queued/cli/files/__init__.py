"""Reading a file of payloads, in constant memory."""

from collections.abc import Iterator
from pathlib import PurePath

from queued.cli.files.csv_layout import Layout
from queued.cli.files.csv_rows import read_csv
from queued.cli.files.json_items import read_json
from queued.cli.files.source import Source
from queued.model.errors import InvalidInput
from queued.model.values import dump_object

__all__ = ["Layout", "Source", "read_payloads"]

_FORMATS = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def read_payloads(source: Source, file_format: str | None, layout: Layout) -> Iterator[str]:
    """Each payload, checked, as one line of JSON."""
    named = file_format or _FORMATS.get(PurePath(source.name).suffix.lower())
    if not named:
        is_csv = layout.delimiter or layout.columns or source.first_character() not in ("{", "[")
        named = "csv" if is_csv else "json"
    if named == "csv":
        rows = read_csv(source, layout)
    elif layout.delimiter or layout.columns:
        raise InvalidInput("--delimiter and --columns are for CSV; if it is, give --format csv")
    else:
        rows = read_json(source, arrays=named == "json")
    for line, payload in rows:
        try:
            yield dump_object(payload, "the payload")
        except InvalidInput as error:
            raise source.refusal(line, str(error)) from None
