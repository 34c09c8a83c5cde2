"""Describes what a running task has printed, which must outlast a worker that is killed."""

from typing import NamedTuple

# How much of the end is kept.
PRINTED_BYTES = 32 * 1024
PRINTED_HEADING = "It had printed:"


class Printed(NamedTuple):
    """Gives what a task's command has written to stdout and stderr since the last such message."""

    task_id: int
    data: bytes


def keep_end(kept: bytearray, data: bytes, size: int = PRINTED_BYTES) -> None:
    """Append the data, and drop all but the last `size` bytes."""
    kept += data
    del kept[:-size]


def printed_text(data: bytearray) -> str:
    # PHP echoes the byte order mark of a script that was saved with one.
    return data.decode("utf-8-sig", "backslashreplace")
