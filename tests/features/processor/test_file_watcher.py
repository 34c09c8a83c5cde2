"""`queue processor --reload`."""

import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.any_database

SERVICE = "from queued import service\nservice('version')(lambda: {})\n"


def test_edits_are_loaded_and_a_broken_one_is_not(project):
    project.add_services(SERVICE.format(1))
    processor = project.start("--reload")

    def version():
        return project.queue.wait(project.queue.add("version"), timeout=60)

    assert version() == 1
    project.write("notes.txt", "not code")
    project.write("services.py", SERVICE.format(2))
    wait_until(lambda: version() == 2, "the edit to be loaded")

    project.write("services.py", "def broken(:")
    processor.wait_for_log("reload failed, so nothing has changed")
    assert version() == 2

    project.write("services.py", SERVICE.format(3))
    wait_until(lambda: version() == 3, "the repair to be loaded")

    project.configure(processor={"workers": 2})
    wait_until(lambda: '"files": ["queued.toml"]' in processor.stderr, "the edit to be noticed")
    processor.popen.terminate()
    assert processor.wait() == 0
    assert "notes.txt" not in processor.stderr
