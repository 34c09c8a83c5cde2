"""Settings, system checks, `migrate` and the command line."""

import json
from types import SimpleNamespace

import pytest

from queued.store.backends import django_databases, registry
from queued.store.backends.postgres.connecting import connection_options
from tests.support.released import released

CHECK = """if True:
    import json, sys
    from django.core import checks
    from django.test import override_settings

    for given in json.load(open("cases.json")):
        with override_settings(QUEUED=given):
            print(json.dumps([f"{m.id} {m.msg}" for m in checks.run_checks(tags=["queued"])]))
"""
MISTAKES = [
    ({}, None),
    (["workers"], "queued.E001 QUEUED must be a dictionary"),
    ({"workers": 8}, 'queued.E001 QUEUED: unknown key "workers"; it belongs in [processor]'),
    ({"database": "defalt"}, 'queued.E001 QUEUED["database"] is not an alias in DATABASES; did'),
    ({"database_url": "sqlite:///x"}, "queued.E001 QUEUED takes no database_url"),
    ({"schema": "queued"}, "queued.E001 QUEUED: schema is for PostgreSQL"),
    ({"defaults": {"on_failure": "cuont"}}, 'queued.W001 on_failure names "cuont", which is not'),
    ({"services": {"crate": {"timeout": 1}}}, 'queued.W001 QUEUED["services"] names "crate"'),
]


@pytest.mark.sqlite_only
def test_system_checks_name_mistakes_in_the_setting(site):
    site.project.write("cases.json", json.dumps([given for given, _ in MISTAKES]))

    lines = site.manage("shell", "-v0", "-c", CHECK).splitlines()

    for line, (_, expected) in zip(lines, MISTAKES, strict=True):
        found = json.loads(line)
        assert [message[: len(expected or "")] for message in found] == [expected][: bool(expected)]


@pytest.mark.sqlite_only
def test_system_checks_name_mistakes_in_the_project(site):
    site.override(default_database={"OPTIONS": {"transaction_mode": "DEFERRED"}})
    site.project.write("queued.toml", "")
    with (site.project.path / "shop/services.py").open("a") as services:
        services.write('\n@service("two")\ndef two(a, b): ...\n')

    output = site.manage("check", exit_code=1)

    assert all(name in output for name in ("queued.E002", "queued.W002", "queued.W003"))


@pytest.mark.any_database
def test_the_command_line_goes_by_the_settings_from_any_folder(site):
    def queue(*args, **options):
        return site.manage("queue", *args, cwd=site.project.path.parent, **options)

    assert queue("add", "count", "--settings", "mysite.settings").strip() == "1"
    assert "count.async" in queue("services")
    assert "manage.py queue [OPTIONS] COMMAND" in queue("--help")
    assert "there is no task 2" in queue("show", "2", exit_code=1)
    assert "--settings" in queue("--database-url", "sqlite:///x", "status", exit_code=2)
    assert site.queue.get(1).model == "count"


@pytest.mark.any_database
def test_the_queue_can_be_in_another_database(site):
    other = site.project.path / "other.db"
    with (site.project.path / "mysite/settings.py").open("a") as settings:
        settings.write(f'DATABASES["tasks"] = dj_database_url.parse("sqlite:///{other}")\n')
        settings.write('QUEUED = {"database": "tasks"}\n')
    add = "shell", "-v0", "-c", "from queued.django import queue; print(queue.add('count'))"

    assert "queued's tables" not in site.manage("migrate")
    assert "manage.py migrate --database tasks" in site.manage(*add, exit_code=1)
    site.manage("migrate", "--database=tasks")

    assert site.manage(*add).strip() == "1"


@pytest.mark.every_database
def test_migrate_upgrades_older_tables_once_their_processor_has_stopped(site):
    project = site.project
    old = {"program": released("0.2.0").queue, "env": {"QUEUED_DATABASE_URL": project.database_url}}
    processor = project.start("--name", "old", **old)
    project.sql("INSERT INTO queue (model, run_at) VALUES ('count', '2999-01-01 00:00:00')")
    count = "shell", "-v0", "-c", "from queued.django import queue; print(queue.count())"
    assert "0002; run `manage.py migrate`" in site.manage(*count, exit_code=1)
    refusal = site.manage("migrate", "shop", exit_code=1)
    assert '"old"' in refusal and "Traceback" not in refusal
    assert processor.stop() == 0

    assert "Upgraded queued's tables" in site.manage("migrate", "shop")

    assert site.manage(*count).strip() == "1"


@pytest.mark.parametrize("host", ["db.example.com", "/run/postgresql", "::1", "db1,db2"])
def test_djangos_settings_reach_the_driver_unchanged(host):
    options = {"sslmode": "require", "pool": True, "assume_role": "a b", "options": "-c x=y"}
    settings = {"NAME": "a/b c", "USER": "me@x", "PASSWORD": "p@:/%?", "HOST": host, "PORT": 6432}
    django = SimpleNamespace(vendor="postgresql", settings_dict={**settings, "OPTIONS": options})

    url = registry.parse_url(django_databases.url_of(django, None))

    assert {key: str(value) for key, value in connection_options(url).items()} == {
        "dbname": "a/b c",
        "user": "me@x",
        "password": "p@:/%?",
        "host": host,
        "port": "6432",
        "sslmode": "require",
        "options": r"-c x=y -c role=a\ b",
    }
