"""Reads a CSV or JSON file of payloads, in constant memory."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from queued.cli.files.csv_rows import Layout, read_csv
from queued.cli.files.json_items import read_json
from queued.cli.files.source import BadLine, Source
from queued.errors import InvalidInput

__all__ = ["BadLine", "Layout", "Source", "read_payloads"]

_FORMATS = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def read_payloads(
    source: Source, file_format: str | None, layout: Layout
) -> Iterator[tuple[int, Any]]:
    """Yield each payload, with the line on which it starts."""
    named = file_format or _FORMATS.get(PurePath(source.name).suffix.lower())
    if not named:
        is_csv = layout.delimiter or layout.columns or not source.starts_with("{", "[")
        named = "csv" if is_csv else "json"
    if named == "csv":
        return read_csv(source, layout)
    if layout.delimiter or layout.columns:
        raise InvalidInput("--delimiter and --columns are for CSV; if it is, give --format csv")
    # In JSON Lines, [] is how PHP writes an empty payload.
    return read_json(source, arrays=named == "json" or not source.starts_with("[]"))
