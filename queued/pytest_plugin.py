"""Provides the fixture that pytest finds wherever queued is installed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from queued import Queue


@pytest.fixture
def temporary_queue(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Queue]:
    """Make an empty queue in its own SQLite file. `queued.testing.drain` runs its tasks."""
    from queued import Queue
    from queued.parsing.urls import file_url

    queue = Queue(file_url(tmp_path_factory.mktemp("queued") / "queue.db"))
    yield queue
    queue.close()
