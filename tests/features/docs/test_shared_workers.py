"""The example in docs/shared-workers.md runs."""

import pytest

from tests.support.manual import blocks, run_console, save_files


@pytest.mark.any_database
def test_the_first_shared_task_runs(project):
    save_files(project, "shared-workers.md")

    [commands] = blocks("shared-workers.md", language="console")
    run_console(project, commands)

    assert project.report("show", 1)["result"] == 200
