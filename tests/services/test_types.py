"""What a type checker makes of an application's services."""

import subprocess
import sys

from tests.support.project import REPOSITORY

TYPED = """
from dataclasses import dataclass
from typing import assert_type

from queued import Task, current_task, service

@dataclass
class Notice:
    order: int

@service("notify", timeout="30s")
def notify(payload: Notice) -> str:
    assert_type(current_task(), Task)
    return "sent"

@service("label")
class Label:
    def execute(self, payload: Notice) -> int:
        return payload.order

assert_type(notify(Notice(7)), str)
assert_type(Label().execute(Notice(7)), int)
notify({"order": 7})  # type: ignore[arg-type]

async def fetch(order: int) -> Notice:
    return Notice(order)

async def process(task: Task) -> None:
    assert_type(task.checkpoint("a", notify, Notice(7)), str)
    assert_type(await task.aio.checkpoint("b", notify, payload=Notice(7)), str)
    assert_type(await task.aio.checkpoint("c", fetch, 7), Notice)
    task.checkpoint("d", notify, 7)  # type: ignore[arg-type]
    await task.aio.checkpoint("e", fetch, "7")  # type: ignore[call-overload]
"""


def test_decorated_services_keep_their_types(tmp_path):
    (tmp_path / "app.py").write_text(TYPED)
    # Other packages are left unread: they would take most of the time.
    options = ["--strict", "--no-site-packages", "--follow-imports=silent", "--config-file="]

    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, f"--cache-dir={tmp_path}", tmp_path / "app.py"],
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout + done.stderr
