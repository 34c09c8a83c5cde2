"""`site` is the Django project in the folder of that name, on the test's database."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from queued import Queue
from tests.support.programs import require_program
from tests.support.project import REPOSITORY


class Site:
    def __init__(self, project, python):
        self.project = project
        self.python = python
        self.queue = Queue(project.database_url, auto_migrate=False)
        project.config_file.unlink()
        project.env["DATABASE_URL"] = project.database_url
        shutil.copytree(Path(__file__).with_name("site"), project.path, dirs_exist_ok=True)

    def override(self, **settings):
        self.project.write("overrides.json", json.dumps(settings))

    def run(self, *args, exit_code=0, cwd=None):
        """Run Python to its end, and return what it printed on both streams."""
        done = subprocess.run(
            [self.python, *map(str, args)],
            cwd=cwd or self.project.path,
            env=self.project.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == exit_code, done.stdout
        return done.stdout

    def manage(self, *args, **options):
        return self.run(self.project.path / "manage.py", *args, **options)

    def start(self, *args):
        manage = self.project.path / "manage.py"
        command = manage, "queue", "processor", *args
        processor = self.project.spawn(*command, program=self.python, cwd=self.project.path.parent)
        processor.wait_for_log("processor started")
        return processor


@pytest.fixture
def site(project, request):
    """On Django 6 if the test's parameter `site` is "6", and else on this Python's Django."""
    python = sys.executable
    if getattr(request, "param", None) == "6":
        python = require_program(str(REPOSITORY / ".venv/django6/bin/python"))
    site = Site(project, python)
    with site.queue:
        yield site
