import os
import pty
import subprocess
import termios

import pytest

from tests.support.project import QUEUE


@pytest.fixture
def on_terminal(project):
    """Runs `queue ARGS` with stdout and stderr on a terminal, and returns what it was sent."""

    def run(*args, columns=80, input=None):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, columns))
        env = {k: v for k, v in project.env.items() if k not in ("COLUMNS", "NO_COLOR")}
        with subprocess.Popen(
            [QUEUE, *map(str, args)],
            cwd=project.path,
            env=env | {"TERM": "xterm"},
            stdin=subprocess.PIPE,
            stdout=theirs,
            stderr=theirs,
        ) as process:
            os.close(theirs)
            process.stdin.write((input or "").encode())
            process.stdin.close()
            sent = b""
            try:
                while more := os.read(ours, 65536):
                    sent += more
            except OSError:
                pass  # How Linux says that the other end has closed.
            os.close(ours)
        assert process.returncode == 0, sent
        return sent.decode()

    return run
