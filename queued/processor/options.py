"""What `queue processor` is asked to do."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass

from queued.model.values import check_name


@dataclass(frozen=True)
class Options:
    name: str
    categories: Sequence[str] = ()
    workers: int | None = None
    stop_when_empty: bool = False
    max_tasks: int | None = None
    max_time: float | None = None
    wait_for_lock: bool = False
    quiet: bool = False


def checked_categories(categories: Sequence[str] | str | None) -> list[str]:
    given = [categories] if isinstance(categories, str) else categories or ()
    return sorted({check_name(pattern, "a category") for pattern in given})


def checked_name(name: str | None, categories: Sequence[str]) -> str:
    if name is not None:
        return check_name(name, "a processor's name")
    host = socket.gethostname()
    return f"{host}:{','.join(categories)}" if categories else host
