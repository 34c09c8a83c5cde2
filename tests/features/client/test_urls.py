"""URLs, paths and Engines lead to the database that their own libraries would open."""

import asyncio
import ssl
import subprocess

import asyncpg
import pytest
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.ext.asyncio import create_async_engine

from queued import AsyncQueue, Queue
from queued.errors import ConfigError, DatabaseError
from queued.store.backends.postgres.connecting import connection_options
from queued.store.backends.registry import parse_url
from tests.support.ports import free_port
from tests.support.postgres import unprivileged
from tests.support.programs import require_program
from tests.support.project import Project


def keywords(url):
    return {key: str(value) for key, value in connection_options(parse_url(url)).items()}


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://",
        "postgres://u@db1:5432,db2:5433/shop?target_session_attrs=read-write",
        "postgresql://db1,db2/shop",
        "postgresql://db1,db2:5433/shop",
        "postgresql://[::1]:5432,[2001:db8::1]:5433/shop",
        "postgresql://[::1]/shop",
        "postgresql://u@%2Fvar%2Frun%2Fpostgresql:5433/shop",
        "postgresql://:5433/shop",
        "postgresql:///shop?host=/tmp/a+b&port=5433",
        "postgresql:///shop?host=db1,db2&port=5433",
        "postgresql://db:5432/shop?user=me@corp&password=a+b",
        "postgresql://me%40corp:p%2F%3F+#@db:5432/my%20shop%40home",
        "postgresql://db/shop?options=-c%20timezone%3DUTC+3&ssl=true",
        "postgresql://db/other?dbname=shop&service=main",
    ],
)
def test_a_url_means_what_it_means_to_libpq(url):
    queue = Queue(url)

    assert keywords(url) == keywords(queue.config.url) == conninfo_to_dict(url)
    assert "a+b" not in repr(queue).replace("/a+b", "")


@pytest.mark.parametrize(
    ("url", "meaning"),
    [
        ("postgresql:///s?host=a:1&host=b:2", "postgresql://a:1,b:2/s"),
        ("postgresql+psycopg://a:1,b:2/s", "postgresql://a:1,b:2/s"),
        ("postgresql://u:12/x@a/s", "postgresql://u:12%2Fx@a/s"),
        ("postgresql://u:5%@a/s", "postgresql://u:5%25@a/s"),
        ("postgresql://a/s?options=-c+jit%3Doff", "postgresql://a/s?options=-c%20jit%3Doff"),
        (
            "postgresql+asyncpg://a/s?ssl=require&prepared_statement_cache_size=0",
            "postgresql://a/s?sslmode=require",
        ),
    ],
)
def test_sqlalchemys_spellings_work_too(url, meaning):
    assert keywords(url) == conninfo_to_dict(meaning)


@pytest.mark.parametrize("url", ["postgresql://u:se@cret@db/s", "postgresql://u:secret/s"])
def test_a_password_is_not_taken_for_an_address(url):
    with pytest.raises(ConfigError, match="percent-encoded") as error:
        Queue(url)

    assert "cret" not in str(error.value)


@pytest.mark.parametrize(
    "url", ["postgresql://u@127.0.0.1/s&password=secret", "mysql://127.0.0.1/s;Password=secret"]
)
def test_a_password_is_not_taken_for_a_part_of_the_name(url):
    with pytest.raises(ConfigError, match="start options with") as error:
        Queue(url)

    assert "secret" not in str(error.value)


@pytest.mark.postgresql_only
def test_a_processor_finds_the_host_that_is_up(project, postgres):
    name = sqlalchemy.make_url(project.database_url).database
    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{postgres.port}"
    url = f"postgresql://postgres@{hosts}/{name}?target_session_attrs=read-write"
    project.configure(database_url=url)
    task_id = project.queue.add("echo")

    project.drain()

    assert project.queue.get(task_id).status == "Complete"


@pytest.mark.parametrize("folder", ["why?", "a?b=c", "50%20off", "100% #1 a@b:c&d", "é+[x]"])
@pytest.mark.parametrize(
    ("url", "file"), [(None, ".queued/queue.db"), ("sqlite:///what?.db?timeout=5", "what?.db")]
)
def test_any_folder_holds_its_own_database(tmp_path, folder, url, file):
    with Project(tmp_path / folder, "sqlite:///queue.db") as project:
        project.configure(database_url=url)
        task_id = project.queue.add("echo")

        assert [task["id"] for task in project.report("list")] == [task_id]
        assert list(tmp_path.rglob("*.db")) == [project.path / file]
        given = sqlalchemy.URL.create("sqlite", database=str(project.path / file))
        with Queue(given) as first, Queue(first.config.url) as second:
            assert second.count() == 1


@pytest.mark.servers_only
def test_the_url_of_a_symfony_application_works_as_it_is(project):
    url = sqlalchemy.make_url(project.database_url)
    url = url.update_query_dict({"serverVersion": "10.11.2-MariaDB", "charset": "utf8"})
    project.configure(database_url=url.render_as_string(hide_password=False))
    task_id = project.queue.add("echo", run_category="🙂")

    assert [(task["id"], task["run_category"]) for task in project.report("list")] == [
        (task_id, "🙂")
    ]


def add_through(engine):
    async def main():
        async with AsyncQueue(engine) as queue, engine.begin() as connection:
            await queue.add("echo", connection=connection)
            await queue.add("echo")
        await engine.dispose()

    asyncio.run(main())


@pytest.mark.postgresql_only
@pytest.mark.parametrize("how", ["asyncpg", "psycopg", "listener", "creator"])
def test_an_async_engine_is_followed_beyond_its_url(project, how):
    url = sqlalchemy.make_url(project.database_url)
    project.sql(f"CREATE SCHEMA {how}")
    login = {"host": url.host, "port": url.port, "user": url.username}
    for_asyncpg = {**login, "database": url.database, "server_settings": {"search_path": how}}
    bare = "postgresql+asyncpg://?prepared_statement_cache_size=0&ssl=prefer"
    if how == "psycopg":
        arguments = {**login, "dbname": url.database, "options": f"-c search_path={how}"}
        engine = create_async_engine("postgresql+psycopg://", connect_args=arguments)
    elif how == "asyncpg":
        engine = create_async_engine(bare, connect_args=for_asyncpg, pool_size=1, max_overflow=0)
    elif how == "creator":
        engine = create_async_engine(bare, async_creator=lambda: asyncpg.connect(**for_asyncpg))
    else:
        engine = create_async_engine(bare)
        sqlalchemy.event.listen(
            engine.sync_engine, "do_connect", lambda *given: given[3].update(for_asyncpg)
        )

    add_through(engine)

    assert project.sql(f"SELECT count(*) FROM {how}.queue") == [(2,)]


@pytest.mark.parametrize("verified", [False, True])
def test_an_asyncpg_engines_tls_and_password_are_kept(own_postgres, verified):
    server = own_postgres
    data = server.sql("SHOW data_directory")[0][0]
    request = "req -x509 -newkey rsa:2048 -nodes -keyout server.key -out server.crt -subj /CN=db"
    command = [require_program("openssl"), *request.split(), "-addext=subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=data, check=True, capture_output=True, **unprivileged())
    server.sql("CREATE ROLE app LOGIN SUPERUSER PASSWORD 'secret'")
    server.sql("ALTER SYSTEM SET ssl = on")
    with open(server.sql("SHOW hba_file")[0][0], "w") as rules:
        rules.write("hostssl all app 127.0.0.1/32 md5\nhost all postgres 127.0.0.1/32 trust\n")
    server.restart()
    tls = ssl.create_default_context(cafile=f"{data}/server.crt") if verified else "require"
    arguments = {"user": "app", "password": lambda: "secret", "ssl": tls}
    url = f"postgresql+asyncpg://127.0.0.1:{server.port}/postgres"

    add_through(create_async_engine(url, connect_args=arguments))

    assert server.sql("SELECT count(*) FROM queue") == [(2,)]


def test_an_engine_that_cannot_connect_gives_our_error():
    engine = create_async_engine(f"postgresql+asyncpg://u:secret@127.0.0.1:{free_port()}/shop")

    with pytest.raises(DatabaseError, match="cannot reach") as error:
        asyncio.run(AsyncQueue(engine).count())

    assert "secret" not in str(error.value)


@pytest.mark.postgresql_only
def test_it_needs_no_free_connection_in_the_engines_pool(project):
    engine = sqlalchemy.create_engine(
        project.engine.url, pool_size=1, max_overflow=0, pool_timeout=1
    )
    with Queue(engine) as queue:
        with engine.begin() as connection:
            queue.add("echo", connection=connection)

        assert queue.count() == 1
    engine.dispose()


@pytest.mark.parametrize(
    "options",
    [
        "sslmode=verify-full&ssl=true",
        "ssl=true&sslmode=verify-full",
        "sslmode=verify-full&ssl=require",
        "sslmode=verify-full&ssl=true&statement_cache_size=0",
    ],
)
def test_the_option_ssl_does_not_weaken_sslmode(options):
    assert keywords(f"postgresql://db/shop?{options}")["sslmode"] == "verify-full"
