"""Fixtures for every test, and the choice of the databases that it runs on.

A test that uses `database_url`, `project` or `queue` runs on one database. If one of the `MARKS` or
its folder says that the database matters, `--other-databases` runs it on the rest.
`--every-database` runs any test on all that it can run on, and `--database=NAME` on that one.
"""

import contextlib
import gc
import os
import sys
import zlib

import pytest

from tests.support.mysql import MariaDB, MySQL, ServerMissing
from tests.support.postgres import Postgres, PostgresMissing, find_binaries
from tests.support.project import Project

DATABASES = ["sqlite", "postgresql", "mariadb"]
SERVERS = {"postgresql": "postgres", "mariadb": "mariadb", "mysql8": "mysql8"}  # their fixtures
QUICK = {"fsync": "off", "full_page_writes": "off", "shared_buffers": "32MB"}

MARKS = {
    "every_database": "the database matters, so it runs on SQLite, PostgreSQL and MariaDB",
    "also_on_mysql": "as every_database, and on MySQL too, which differs from MariaDB here",
    "servers_only": "as every_database, but it needs a server",
    "any_database": "the database plays no part, so it always runs on SQLite",
    "without_mariadb": "cannot apply to MariaDB or MySQL",
    "on_other_database": "given to the runs of a test that only --other-databases makes",
    **{f"{database}_only": "needs this database" for database in DATABASES},
}
MARKS_FOR_SEVERAL = {"every_database", "also_on_mysql", "servers_only"}
# These folders test SQL and locking, so their tests need no `every_database`.
EVERY_DATABASE_FOLDERS = {"client", "debounce", "faults", "store", "upgrade"}
# These test what lies above the engine. The other folders' modules are spread over the databases.
SQLITE_FOLDERS = {"cli", "deploy", "docs", "services", "testing", "web"}


def pytest_addoption(parser):
    parser.addoption("--database", choices=[*DATABASES, "mysql8"], help="run on this one alone")
    parser.addoption("--other-databases", action="store_true", help="run what a plain run leaves")
    parser.addoption("--every-database", action="store_true", help="run each test on all four")


def pytest_configure(config):
    for name, meaning in MARKS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_generate_tests(metafunc):
    for name, scope in [("database", "function"), ("module_database", "module")]:
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, _chosen_databases(metafunc), scope=scope)


def _possible_databases(marks):
    """List the databases that a test with these marks can run on."""
    possible = [name for name in DATABASES if f"{name}_only" in marks]
    if not possible and "any_database" in marks:
        possible = ["sqlite"]
    if not possible:
        possible = [name for name in DATABASES if name in SERVERS or "servers_only" not in marks]
    if "without_mariadb" in marks:
        return [name for name in possible if name != "mariadb"]
    return [*possible, "mysql8"] if "mariadb" in possible else possible


def _chosen_databases(metafunc):
    """List the databases that matter for a test, with the one of a plain run first."""
    test = metafunc.definition
    marks = {mark.name for mark in test.iter_markers()}
    if any(mark.name == "every_database" for mark in test.own_markers):
        marks.discard("any_database")  # It is an exception in its module.
    possible = _possible_databases(marks)
    if test.config.option.every_database or test.config.option.database:
        return possible
    usual = [name for name in possible if name != "mysql8"]
    folder = test.path.parent.name
    matters = folder in EVERY_DATABASE_FOLDERS or marks & MARKS_FOR_SEVERAL
    if folder in SQLITE_FOLDERS and not matters:
        return usual[:1]
    # The same in every session, and for all the tests of a module that may share a processor.
    by_name = matters and "module_database" not in metafunc.fixturenames
    first = usual[zlib.crc32((test.name if by_name else test.path.name).encode()) % len(usual)]
    wanted = possible if "also_on_mysql" in marks else usual
    others = (name for name in wanted if matters and name != first)
    return [first, *(pytest.param(name, marks=pytest.mark.on_other_database) for name in others)]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if wanted := config.option.database:
            return _database_of(item) in (wanted, None)
        return bool(item.get_closest_marker("on_other_database")) == config.option.other_databases

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
    # pytest groups by a parameter's position, and would set a module's database up many times.
    items.sort(key=lambda item: (item.path, _parameters(item).get("module_database", "")))


def pytest_collection_finish():
    gc.freeze()  # The collected tests stay to the end, and would slow every full collection.


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _database_of(item):
    return _parameters(item).get("database") or _parameters(item).get("module_database")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return (os.cpu_count() or 1) + 1  # A test often waits for a process, a lease or a timer.


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class OneBroker(LoadFileScheduling):
        """A file's tests share fixtures, and all of RabbitMQ's share a broker."""

        def _split_scope(self, nodeid):
            folder = "tests/features/rabbitmq/"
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


@pytest.fixture
def no_services_yet(monkeypatch):
    """Hide the services that this process has declared so far, and forget the test's own after."""
    monkeypatch.setattr("queued.services.registry._declared", {})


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
