import shutil
import socket

import httpx
import pytest

from tests.support.programs import require_program
from tests.support.project import REPOSITORY


@pytest.fixture
def example(project):
    """Turns the project into a copy of an example, on the test's database."""

    def copy(name):
        leftovers = shutil.ignore_patterns(".queued", "*.db*", "db.sqlite3*", "__pycache__")
        source = REPOSITORY / "examples" / name
        shutil.copytree(source, project.path, dirs_exist_ok=True, ignore=leftovers)
        # No poll comes within a test, so only a commit's wake-up can start a task.
        with project.config_file.open("a") as config:
            config.write('[processor]\npoll_interval = "1h"\n')
        # SQLite is left to the example's default, as in the docs.
        project.env.pop("DATABASE_URL", None)
        if not project.database_url.startswith("sqlite"):
            project.env["DATABASE_URL"] = project.database_url
        return project

    return copy


@pytest.fixture
def serve(project):
    """Starts a web server on the socket `{fd}`, and gives a client for it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"

        def start(program, *args):
            fd = listener.fileno()
            args = [arg.format(fd=fd) for arg in args]
            project.spawn(*args, program=require_program(program), pass_fds=[fd])
            listener.close()  # so that a server that dies refuses connections
            return client

        with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
            yield start
