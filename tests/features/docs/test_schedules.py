"""The examples of debouncing and of stored schedules in docs/schedules.md run as written."""

import sys

import pytest

from tests.support.manual import blocks, run_console

pytestmark = pytest.mark.any_database


def run_python(project, *texts):
    script = project.spawn(project.write("example.py", "\n".join(texts)), program=sys.executable)
    assert script.wait() == 0, script.stderr


def test_the_debouncing_examples_run(project):
    project.configure(imports=[])

    run_python(project, blocks("schedules.md", "Debouncing", "python")[0].text)
    run_console(project, blocks("schedules.md", "Debouncing", "console")[0])

    assert [task.payload["price"] for task in project.queue.list()] == [15]


def test_the_stored_schedule_example_runs(project):
    [example] = blocks("schedules.md", "Stored schedules", "python")

    run_python(project, "import queued", "queue = queued.Queue.from_config()", example.text)
