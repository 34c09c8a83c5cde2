"""Adds a task for each payload in a file, for `queue add --file`."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePath
from typing import Any, BinaryIO

import click

from queued.cli.app import App
from queued.cli.files.csv_rows import Layout, read_csv
from queued.cli.files.json_items import read_json
from queued.cli.files.source import BadLine, Source
from queued.cli.output import say_json_line
from queued.errors import InvalidInput, QueuedError
from queued.payloads.values import dump_object

_FORMATS = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def add_file(
    app: App,
    task: dict[str, Any],
    file: str,
    *,
    dry_run: bool,
    file_format: str | None,
    encoding: str | None,
    delimiter: str | None,
    skip_lines: int | None,
    columns: list[str] | None,
    as_is: bool,
) -> int:
    """Add a copy of `task` for each payload in the file, and return how many."""
    line = count = 0

    def tasks() -> Iterator[dict[str, Any]]:
        nonlocal line
        for line, payload in payloads:  # noqa: B007
            yield task | {"payload": payload}

    with _opened(file, with_progress=sys.stderr.isatty() and not dry_run) as stream:
        source = Source(stream, "stdin" if file == "-" else file, encoding)
        source.skip_lines(skip_lines or 0)
        layout = Layout(delimiter, columns, as_is)
        payloads = _read_payloads(source, file_format, layout)
        try:
            if not dry_run:
                return app.queue.add_stream(tasks())
            for each in tasks():
                dump_object(each["payload"], "payload")
                say_json_line(each["payload"])
                count += 1
        except BadLine:
            raise
        except InvalidInput as error:
            # The client checks each task as it takes it, so the last one is at fault.
            raise source.error_at(line, str(error)) from None
    return count


def _read_payloads(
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


@contextmanager
def _opened(file: str, *, with_progress: bool) -> Iterator[BinaryIO]:
    with ExitStack() as stack:
        try:
            stream: Any = stack.enter_context(click.open_file(file, "rb"))
        except OSError as error:
            raise InvalidInput(f"cannot read {file}: {error.strerror}; check --file") from None
        if with_progress and not stream.isatty():
            stream = stack.enter_context(_progress_bar(stream))
        try:
            yield stream
        except BrokenPipeError:
            raise
        except OSError as error:
            raise QueuedError(
                f"nothing was added: {error.strerror}; check the file, and the room in TMPDIR"
            ) from None


@contextmanager
def _progress_bar(stream: BinaryIO) -> Iterator[BinaryIO]:
    from rich.console import Console
    from rich.progress import BarColumn, FileSizeColumn, Progress, TimeElapsedColumn

    size = os.fstat(stream.fileno()).st_size if stream.seekable() else None
    columns = ("Adding", BarColumn(), FileSizeColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        # One byte more keeps the clock running while the rows are inserted.
        bar = progress.add_task("", total=(size or 0) + 1)
        counting = progress.wrap_file(stream, task_id=bar)
        if size is None:
            progress.tasks[0].total = None
        yield counting
