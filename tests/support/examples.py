"""Runs an example from examples/ in a test's project."""

import shutil
import sys
import tomllib

from tests.support.project import REPOSITORY
from tests.support.waiting import wait_until


def start_example(project, name, server, variable):
    """Copy an example, start its server, and name that server's address in a variable."""
    folder = REPOSITORY / "examples" / name
    for path in folder.glob("*.py"):
        shutil.copy(path, project.path)
    project.configure(**tomllib.loads((folder / "queued.toml").read_text()))
    process = project.spawn(server, 0, program=sys.executable)
    wait_until(lambda: "\n" in process.stdout, "the example's server to start")
    project.env[variable] = process.stdout.strip()
    return process
