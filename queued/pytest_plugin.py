"""The fixture that pytest finds wherever queued is installed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from queued import Queue


@pytest.fixture
def temporary_queue(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Queue]:
    """An empty queue in a SQLite file of its own. Run its tasks with `queued.testing.drain`."""
    from queued import Queue
    from queued.config.urls import file_url

    queue = Queue(file_url(tmp_path_factory.mktemp("queued") / "queue.db"))
    yield queue
    queue.close()
