"""Fixtures that run an earlier release in a project. A test with `release` runs for each one."""

import json

import pytest

from tests.support.released import RELEASES, released

FORMATS = {"0.1.0": "0001", "0.2.0": "0002"}
MYSQL = ("mariadb", "mysql8")


class Release:
    """Runs a release with a project's configuration, services and database."""

    def __init__(self, project, number):
        self.project = project
        self.format = FORMATS[number]
        self.installation = released(number)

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


def pytest_generate_tests(metafunc):
    if "release_number" in metafunc.fixturenames:
        metafunc.parametrize("release_number", RELEASES)


def pytest_collection_modifyitems(config, items):
    """Leave out 0.1.0 on the databases that it does not support."""

    def is_supported(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return given.get("release_number") != "0.1.0" or given["database"] not in MYSQL

    config.hook.pytest_deselected(items=[item for item in items if not is_supported(item)])
    items[:] = filter(is_supported, items)


@pytest.fixture
def release(project, release_number):
    """The release, once it has created its tables in the project's database."""
    return _with_tables(Release(project, release_number))


@pytest.fixture
def last_release(project):
    """The same, for a test that one release is enough for."""
    return _with_tables(Release(project, max(RELEASES)))


def _with_tables(release):
    assert release.report("db", "upgrade") == {"from": None, "to": release.format}
    return release
