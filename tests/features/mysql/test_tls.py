"""TLS options reach the server's handshake, from a URL, an option file, an Engine and Django."""

import contextlib
import ssl
import sys

import pytest
from sqlalchemy.ext.asyncio import create_async_engine

from queued import ConfigError, DatabaseError, Queue
from queued.store.database import Database
from tests.conftest import start_or_skip
from tests.support.certificates import make_certificates
from tests.support.mysql import PASSWORD, USER, MariaDB, MySQL
from tests.support.project import Project

pytestmark = [pytest.mark.mariadb_only, pytest.mark.also_on_mysql]
on_both_drivers = pytest.mark.parametrize("scheme", ["mysql", "mysql+mysqldb"])

STRICTEST = "ssl_verify_cert=true&ssl_verify_identity=true"
CHECKING_ALL = [
    "",
    STRICTEST,
    "ssl_disabled=false",
    "ssl_verify_cert=true",
    "ssl_verify_identity=1",
    "ssl=true",
    "ssl_mode=VERIFY_IDENTITY",
    "ssl-mode=verify_identity",
]
DJANGO_SETTINGS = """
    import ssl
    {prelude}
    SECRET_KEY = "x"
    INSTALLED_APPS = ["queued.django"]
    QUEUED = {{"imports": ["jobs"]}}
    DATABASES = {{"default": {{"ENGINE": "django.db.backends.mysql", **{database}}}}}
    DATABASES["default"]["OPTIONS"] = {options}
"""
PYMYSQL = "import pymysql; pymysql.version_info = (9, 0, 0); pymysql.install_as_MySQLdb()"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    make_certificates(folder)
    return folder


@pytest.fixture(scope="module")
def server(module_database, files):
    kind = MySQL if module_database == "mysql8" else MariaDB
    own = {"ssl_cert": files / "server.pem", "ssl_key": files / "server.key"}
    with start_or_skip(kind, ssl_ca=files / "ca.pem", **own) as server:
        server.create_database("queued_tls")
        yield server


@pytest.fixture(autouse=True)
def _beside_the_certificates(files, monkeypatch):
    monkeypatch.chdir(files)


def url_of(server, scheme, options, host="127.0.0.1", user=USER):
    return f"{scheme}://{user}:{PASSWORD}@{host}:{server.port}/queued_tls?{options}"


def misnamed(server, scheme, options):
    """Reach the server by a name that its certificate does not have."""
    return url_of(server, scheme, options, host="127.1")


def is_encrypted(target):
    with contextlib.closing(Database(target)) as store, store.session() as session:
        return bool(session.script("SHOW SESSION STATUS LIKE 'Ssl_cipher'").fetchone()[1])


def assert_refused(target, words="(?i)certificate"):
    with pytest.raises(DatabaseError, match=words):
        is_encrypted(target)


@on_both_drivers
@pytest.mark.parametrize("options", CHECKING_ALL)
def test_the_given_authority_and_the_host_name_are_checked(server, scheme, options, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "other.pem")
    assert is_encrypted(url_of(server, scheme, f"ssl_ca=ca.pem&{options}"))
    assert_refused(misnamed(server, scheme, f"ssl_ca=ca.pem&{options}"))
    assert_refused(url_of(server, scheme, f"ssl_ca=missing.pem&{options}"), "missing.pem")

    monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
    assert_refused(url_of(server, scheme, f"ssl_ca=other.pem&{options}"))


@on_both_drivers
def test_without_an_authority_those_of_the_system_are_checked(server, scheme, monkeypatch):
    assert_refused(url_of(server, scheme, STRICTEST))

    monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
    assert is_encrypted(url_of(server, scheme, STRICTEST))
    assert_refused(misnamed(server, scheme, STRICTEST))


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("mysql", "ssl_check_hostname=false"),
        ("mysql", "ssl_verify_identity=false"),
        ("mysql", "ssl_mode=VERIFY_CA"),
        ("mysql", "ssl_mode=REQUIRED"),
        ("mysql+mysqldb", "ssl_mode=REQUIRED"),
    ],
)
def test_the_host_name_can_be_left_unchecked(server, scheme, options):
    assert is_encrypted(misnamed(server, scheme, f"ssl_ca=ca.pem&{options}"))
    assert_refused(misnamed(server, scheme, f"ssl_ca=other.pem&{options}"))


@on_both_drivers
def test_tls_can_be_unchecked_or_off(server, scheme):
    assert is_encrypted(misnamed(server, scheme, "ssl=true"))
    assert is_encrypted(misnamed(server, scheme, "ssl_ca=other.pem&ssl_verify_cert=false"))
    assert not is_encrypted(url_of(server, scheme, "ssl_disabled=true"))


@on_both_drivers
def test_a_client_certificate_is_sent(server, scheme):
    server.sql(f"CREATE USER IF NOT EXISTS certified IDENTIFIED BY '{PASSWORD}' REQUIRE X509")
    server.sql("GRANT ALL ON queued_tls.* TO certified")
    url = url_of(server, scheme, f"ssl_ca=ca.pem&{STRICTEST}", user="certified")

    assert is_encrypted(f"{url}&ssl_cert=client.pem&ssl_key=client.key")
    assert_refused(url, "Access denied")


@on_both_drivers
@pytest.mark.parametrize(
    "options", ["ssl_ca=ca.pem", "ssl_ca=ca.pem&ssl_disabled=false", "ssl=1", "ssl_mode=REQUIRED"]
)
def test_a_server_without_tls_is_refused(mariadb, scheme, options):
    url = mariadb.url("information_schema").replace("mysql", scheme, 1)

    assert not is_encrypted(url)
    assert_refused(f"{url}?{options}", "SSL is required")


@on_both_drivers
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("ssl_verify_identity=ture", "true or false"),
        ("sslmode=verify-full", "VERIFY_IDENTITY"),
        ("ssl_crl=revoked.pem", "ssl_crl"),
        ("tls_version=TLSv1.3", "tls_version"),
        ("ssl_ca=ca.pem&ssl_disabled=true", "turns TLS off"),
        ("ssl_ca=ca.pem&ssl_ca=other.pem", "one value"),
        ("read_default_file=missing.cnf", "missing.cnf"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(mariadb, scheme, options, words):
    with pytest.raises(ConfigError, match=words):
        is_encrypted(url_of(mariadb, scheme, options))


@on_both_drivers
def test_an_option_file_is_heeded(server, scheme, tmp_path):
    def with_file(url, *lines):
        (tmp_path / "my.cnf").write_text("\n".join(["[client]", *lines, ""]))
        return f"{url}&read_default_file={tmp_path / 'my.cnf'}"

    url = url_of(server, scheme, "ssl=true")

    assert is_encrypted(with_file(url, "ssl-ca = 'ca.pem'"))
    assert_refused(with_file(url, "ssl-ca = other.pem"))
    assert_refused(with_file(url, "ssl-mode = VERIFY_IDENTITY"))
    assert_refused(with_file(url, "ssl-verify-server-cert"))


@pytest.mark.parametrize(
    "text", ["[Client]\n{}", "\ufeff[client]\n{}", "[client]\n!include\tmore.cnf"]
)
def test_no_spelling_of_an_option_file_hides_its_options(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.cnf").write_text(text.format("database = shop"), "utf-8")
    (tmp_path / "more.cnf").write_text("[client]\ndatabase = shop")

    with Queue("mysql:///?read_default_file=my.cnf") as queue:
        assert "/shop" in repr(queue)


def test_an_option_file_that_the_driver_cannot_read_is_not_quoted(mariadb, tmp_path):
    (tmp_path / "my.cnf").write_text("password = hunter2\n")

    with pytest.raises(ConfigError, match="read_default_file") as error:
        is_encrypted(url_of(mariadb, "mysql", f"read_default_file={tmp_path / 'my.cnf'}"))

    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("driver", ["aiomysql", "asyncmy"])
def test_an_async_engine_lends_its_context_and_password(server, driver):
    def engine(authority, locate=url_of):
        url = locate(server, f"mysql+{driver}", "").replace(PASSWORD, "stale")
        arguments = {"ssl": ssl.create_default_context(cafile=authority), "password": PASSWORD}
        return create_async_engine(url, connect_args=arguments).sync_engine

    assert is_encrypted(engine("ca.pem"))
    assert_refused(engine("other.pem"))
    assert_refused(engine("ca.pem", misnamed))


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_async_engine_that_hides_its_options_is_refused(mariadb):
    async def create():
        raise AssertionError("it belongs to the application's loop")

    engine = create_async_engine(url_of(mariadb, "mysql+aiomysql", ""), async_creator=create)

    with pytest.raises(ConfigError, match="give Queue a URL"):
        is_encrypted(engine.sync_engine)


@pytest.fixture
def manage(server, tmp_path):
    """Run a command of a Django project with these OPTIONS, and return its exit code and log."""
    url = server.create_database()
    database = {"NAME": url.rpartition("/")[2], "HOST": "127.0.0.1", "PORT": server.port}
    database |= {"USER": USER, "PASSWORD": PASSWORD}

    def manage(prelude, options, *command):
        text = DJANGO_SETTINGS.format(prelude=prelude, database=database, options=options)
        project.write("settings.py", text)
        process = project.spawn("-B", "-m", "django", *command, program=sys.executable)
        return process.wait(), process.stderr

    with Project(tmp_path / "project", url) as project:
        project.config_file.unlink()
        project.env["DJANGO_SETTINGS_MODULE"] = "settings"
        project.write("jobs.py", "import queued\nqueued.service('nothing')(lambda: None)\n")
        yield manage


@pytest.mark.parametrize(
    ("prelude", "options"),
    [
        (PYMYSQL, "{'ssl': ssl.create_default_context(cafile=CA)}"),
        (PYMYSQL, "{'ssl_ca': CA, 'ssl_verify_cert': True, 'ssl_verify_identity': True}"),
        ("", "{'ssl': {'ca': CA}}"),
    ],
    ids=["context", "PyMySQL", "mysqlclient"],
)
def test_djangos_processor_makes_the_same_checks(manage, files, prelude, options):
    right, wrong = (options.replace("CA", f"'{files / name}.pem'") for name in ("ca", "other"))

    assert manage(prelude, right, "migrate")[0] == 0
    assert manage(prelude, right, "queue", "processor", "--stop-when-empty")[0] == 0
    code, log = manage(prelude, wrong, "queue", "status")

    assert code == 1
    assert "cannot reach the database" in log
    assert "certificate" in log


def test_a_context_that_djangos_driver_would_ignore_is_refused(manage):
    code, log = manage("", "{'ssl': ssl.create_default_context()}", "queue", "status")

    assert code == 78
    assert "mysqlclient ignores an SSLContext" in log
