"""Fixtures that run the released code in a project, beside this code."""

import json

import pytest

from tests.support.released import released


class Release:
    """Runs release 661afd3 with a project's configuration, services and database."""

    def __init__(self, project):
        self.project = project
        self.installation = released()

    def run(self, *args):
        """Run `queue ARGS`, and return what it printed."""
        return self._finish(self.project.spawn(*args, program=self.installation.queue))

    def report(self, *args):
        return json.loads(self.run(*args, "--json"))

    def python(self, source):
        """Run a program, and return the JSON that it printed, if any."""
        program = self.project.write("released_program.py", source)
        printed = self._finish(self.project.spawn(program, program=self.installation.python))
        return json.loads(printed or "null")

    def start(self, *args):
        return self.project.start(*args, program=self.installation.queue)

    def drain(self, *args):
        return self.project.drain(*args, program=self.installation.queue)

    def _finish(self, process):
        assert process.wait() == 0, process.stderr
        return process.stdout


@pytest.fixture
def release(project):
    """The released code, once it has created its tables in the project's database."""
    release = Release(project)
    assert release.report("db", "upgrade") == {"from": None, "to": "0001"}
    return release
