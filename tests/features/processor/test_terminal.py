"""On a terminal, the processor writes for a person."""

import contextlib
import os
import pty
import re

import pytest

pytestmark = pytest.mark.any_database


def drain_on_a_terminal(project):
    screen, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    env = {"TERM": "xterm", "COLUMNS": "200"}
    processor = project.spawn("processor", "--stop-when-empty", env=env, **streams)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # how Linux says that the last writer has gone
        while chunk := os.read(screen, 65536):
            shown += chunk
    os.close(screen)
    assert processor.wait() == 0
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", shown.decode())


def test_a_drain_shows_readable_logs_and_a_progress_bar(project, queue):
    queue.add_many([{"model": "echo", "run_category": "mail"}] * 7)

    shown = drain_on_a_terminal(project)

    assert len(re.findall(r"task complete .*category=mail", shown)) == 7
    assert '"event"' not in shown
    assert re.search(r"7/7|100%", shown)
