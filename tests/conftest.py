"""Fixtures for every test.

A test that uses `database_url`, `project` or `queue` runs once per database. To run it once in
all, mark the test or its module: `any_database` if the database does not matter, or `sqlite_only`
or `postgresql_only` if it needs that one.
"""

import contextlib
import os

import pytest

from tests.support.postgres import Postgres, PostgresMissing, find_binaries
from tests.support.project import Project

DATABASES = ["sqlite", "postgresql"]
QUICK = {"fsync": "off", "full_page_writes": "off", "shared_buffers": "32MB"}


def pytest_configure(config):
    for database in DATABASES:
        config.addinivalue_line("markers", f"{database}_only: needs this database")
    config.addinivalue_line("markers", "any_database: one will do, so it runs on SQLite")


def pytest_generate_tests(metafunc):
    only = [name for name in DATABASES if metafunc.definition.get_closest_marker(f"{name}_only")]
    if not only and metafunc.definition.get_closest_marker("any_database"):
        only = ["sqlite"]
    for name, scope in [("database", "function"), ("module_database", "module")]:
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, only or DATABASES, scope=scope)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class OneBroker(LoadFileScheduling):
        """A file's tests share fixtures, and all of RabbitMQ's share a broker."""

        def _split_scope(self, nodeid):
            folder = "tests/rabbitmq/"
            return folder if nodeid.startswith(folder) else super()._split_scope(nodeid)

    return OneBroker(config, log)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = _refuse_skip_in_ci((yield))
    project = getattr(item, "funcargs", {}).get("project")
    if report.failed and project:
        for process in project.processes:
            report.sections.append((" ".join(map(str, process.popen.args)), process.stderr[-6000:]))
    return report


def _refuse_skip_in_ci(report):
    in_ci = os.environ.get("CI", "").lower() in ("true", "1")
    if in_ci and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped in CI. {report.longrepr[2]}"
    return report


def _quick_postgres():
    try:
        find_binaries()
    except PostgresMissing as missing:
        pytest.skip(str(missing))
    return Postgres(**QUICK)


@pytest.fixture(scope="session")
def postgres():
    """The server that this process's tests share. Never stop it: use `own_postgres`."""
    with _quick_postgres() as server:
        yield server


@pytest.fixture
def own_postgres():
    """A server for one test, to stop or crash."""
    with _quick_postgres() as server:
        yield server


@contextlib.contextmanager
def _empty_database(database, request, folder):
    if database == "sqlite":
        yield f"sqlite:///{folder / 'queue.db'}"
    else:
        server = request.getfixturevalue("postgres")
        url = server.create_database()
        yield url
        server.drop_database(url)


@pytest.fixture
def database_url(database, request, tmp_path):
    """An empty database. `database` is "sqlite" or "postgresql"."""
    with _empty_database(database, request, tmp_path) as url:
        yield url


@pytest.fixture
def project(tmp_path, database_url):
    with Project(tmp_path / "project", database_url) as project:
        yield project


@pytest.fixture
def queue(project):
    """The project's client. It has read the configuration: see `Project.queue` to defer that."""
    return project.queue


@pytest.fixture(scope="module")
def module_project(module_database, request, tmp_path_factory):
    """A project for a whole module, whose tests can then share one running processor."""
    folder = tmp_path_factory.mktemp("module")
    with (
        _empty_database(module_database, request, folder) as url,
        Project(folder / "project", url) as project,
    ):
        yield project
