"""Fixtures for every test.

A test that uses `database_url`, `project` or `queue` runs once per database. To run it once in
all, mark the test or its module: `any_database` if the database does not matter, or `sqlite_only`
or `postgresql_only` or `mariadb_only` if it needs that one. `servers_only` leaves SQLite out.
`without_mariadb` is for what the release or another program cannot do there.
`also_on_mysql` adds MySQL 8, as the database "mysql8", wherever a test runs on MariaDB.
`--database=NAME` leaves out the runs on the other databases. With "mysql8", every test that runs
on MariaDB runs on MySQL instead.
"""

import contextlib
import os
import sys

import pytest

from tests.support.mysql import MariaDB, MySQL, ServerMissing
from tests.support.postgres import Postgres, PostgresMissing, find_binaries
from tests.support.project import Project

DATABASES = ["sqlite", "postgresql", "mariadb"]
SERVERS = {"postgresql": "postgres", "mariadb": "mariadb", "mysql8": "mysql8"}  # their fixtures
QUICK = {"fsync": "off", "full_page_writes": "off", "shared_buffers": "32MB"}


def pytest_addoption(parser):
    parser.addoption("--database", choices=[*DATABASES, "mysql8"], help="run on this one alone")


def pytest_configure(config):
    for database in DATABASES:
        config.addinivalue_line("markers", f"{database}_only: needs this database")
    config.addinivalue_line("markers", "any_database: one will do, so it runs on SQLite")
    config.addinivalue_line("markers", "servers_only: needs a database server")
    config.addinivalue_line("markers", "without_mariadb: cannot apply to MariaDB")
    config.addinivalue_line("markers", "also_on_mysql: runs on MySQL as well as on MariaDB")


def pytest_generate_tests(metafunc):
    only = [name for name in DATABASES if metafunc.definition.get_closest_marker(f"{name}_only")]
    if not only and metafunc.definition.get_closest_marker("any_database"):
        only = ["sqlite"]
    if not only and metafunc.definition.get_closest_marker("servers_only"):
        only = [name for name in DATABASES if name in SERVERS]
    chosen = only or DATABASES
    if metafunc.definition.get_closest_marker("without_mariadb"):
        chosen = [name for name in chosen if name != "mariadb"]
    wants_mysql = metafunc.config.getoption("database") == "mysql8"
    if "mariadb" in chosen and (
        wants_mysql or metafunc.definition.get_closest_marker("also_on_mysql")
    ):
        chosen = [*chosen, "mysql8"]
    for name, scope in [("database", "function"), ("module_database", "module")]:
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, chosen, scope=scope)


def pytest_collection_modifyitems(config, items):
    if wanted := config.getoption("database"):
        others = [item for item in items if _database_of(item) not in (wanted, None)]
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item not in others]


def _database_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("database") or parameters.get("module_database")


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


def start_or_skip(kind, **settings):
    try:
        return kind(**settings)
    except ServerMissing as missing:
        pytest.skip(str(missing))


@pytest.fixture(scope="session")
def mariadb():
    """The MariaDB that this process's tests share. Never stop it."""
    with start_or_skip(MariaDB) as server:
        yield server


@pytest.fixture(scope="session")
def mysql8():
    """The MySQL that this process's tests share. Never stop it."""
    with start_or_skip(MySQL) as server:
        yield server


@pytest.fixture
def database_server(database, request):
    """The shared server of `database`, in a test that is marked `servers_only`."""
    return request.getfixturevalue(SERVERS[database])


@contextlib.contextmanager
def _empty_database(database, request, folder):
    if database == "sqlite":
        yield f"sqlite:///{folder / 'queue.db'}"
    else:
        server = request.getfixturevalue(SERVERS[database])
        url = server.create_database()
        yield url
        server.drop_database(url)


@pytest.fixture
def database_url(database, request, tmp_path):
    """An empty database. `database` is one of DATABASES, or "mysql8"."""
    with _empty_database(database, request, tmp_path) as url:
        yield url


@contextlib.contextmanager
def _forgetting_projects(folder):
    """Forget the services and modules of the projects that were loaded in this process."""
    from queued.services import registry

    modules, path, declared = set(sys.modules), list(sys.path), dict(registry._declared)
    yield
    sys.path[:] = [each for each in sys.path if each in path or not each.startswith(folder)]
    for name in sys.modules.keys() - modules:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(folder):
            del sys.modules[name]
    for model, service in list(registry._declared.items()):
        if model not in declared and getattr(service.target, "__module__", "") not in sys.modules:
            del registry._declared[model]


@pytest.fixture(autouse=True, scope="module")
def _isolated_module(tmp_path_factory):
    with _forgetting_projects(str(tmp_path_factory.getbasetemp())):
        yield


@pytest.fixture(autouse=True)
def _isolated_test(tmp_path_factory):
    with _forgetting_projects(str(tmp_path_factory.getbasetemp())):
        yield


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
