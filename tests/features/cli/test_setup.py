"""`services`, `schedules`, `db upgrade` and `doctor`, before any processor runs."""

import json
from datetime import datetime

import pytest
import sqlalchemy

from queued.cli import checks
from tests.support.ports import free_port

NIGHTLY = {"cron": "30 2 * * *", "model": "echo", "timezone": "Asia/Tokyo"}


def faults(project, exit_code):
    """What `doctor` found wrong, as {check: "level: message ..."}."""
    found = {}
    for each in json.loads(project.invoke("doctor", "--json", exit_code=exit_code).stdout):
        if each["level"] != "ok":
            found[each["check"]] = found.get(each["check"], "") + "{level}: {message}".format(
                **each
            )
    return found


@pytest.mark.any_database
def test_services_shows_settings_but_no_secrets(project):
    project.write("carrier.py", "def label(payload, key): ...")
    label = {"target": "carrier:label", "args": {"key": "hunter2"}, "timeout": "1m"}
    project.configure(services={"label": label})

    shown = project.invoke("services").stdout

    assert shown.splitlines()[-1].split() == ["label", "carrier:label", "timeout=60s"]
    assert "hunter2" not in shown


def test_schedules_gives_the_next_times_in_their_own_zone(project):
    project.configure(schedules={"nightly": NIGHTLY})

    [schedule] = project.report("schedules", "--count", 2)

    first, second = map(datetime.fromisoformat, schedule["upcoming"])
    assert (f"{first:%H:%M%z}", (second - first).days) == ("02:30+0900", 1)
    assert project.invoke("schedules").stdout.count("02:30:00 JST") == 3


@pytest.mark.every_database
def test_the_printed_script_makes_working_tables_and_then_has_nothing_to_do(project):
    project.configure(auto_migrate=False)

    script = project.invoke("db", "upgrade", "--sql").stdout

    assert sqlalchemy.inspect(project.engine).get_table_names() == []
    project.run_script(script)
    assert project.invoke("add", "echo", "--no-check").stdout == "1\n"
    assert project.report("db", "upgrade", "--sql")["sql"] == ""


@pytest.mark.any_database
def test_the_script_can_be_written_without_the_database(project):
    project.configure(database_url=f"postgresql://queue@127.0.0.1:{free_port()}/shop")

    done = project.invoke("db", "upgrade", "--sql")

    assert "CREATE TABLE IF NOT EXISTS queue " in done.stdout
    assert "without the tables" in done.stderr


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("version", "warns"),
    {
        "3.40.1": 1,
        "3.44.5": 1,
        "3.44.6": 0,
        "3.45.9": 1,
        "3.50.7": 0,
        "3.51.2": 1,
        "3.51.3": 0,
    }.items(),
)
def test_doctor_warns_of_the_wal_reset_bug(project, queue, monkeypatch, version, warns):
    queue.count()
    monkeypatch.setattr("sqlite3.sqlite_version_info", tuple(map(int, version.split("."))))

    assert faults(project, 0).get("database", "").count("WAL reset bug") == warns


@pytest.mark.every_database
def test_doctor_creates_nothing(project, tmp_path):
    assert "queue db upgrade" in "".join(faults(project, 0).values())

    assert not [*tmp_path.rglob("*.db"), *tmp_path.rglob(".queued")]
    assert sqlalchemy.inspect(project.engine).get_table_names() == []


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("settings", "exit_code", "check", "words"),
    [
        ({"procesor": {}}, 78, "configuration", 'did you mean "processor"'),
        ({"database_url": "oracle://db/shop"}, 78, "configuration", "postgresql://"),
        ({"categories": {"*:eu": {}}}, 0, "configuration", "trailing *"),
        ({"imports": ["absent"]}, 78, "services", "absent"),
        ({"schedules": {"a": NIGHTLY | {"model": "ecko"}}}, 0, "services", 'mean "echo"'),
        ({"defaults": {"on_failure": "alert"}}, 0, "services", 'on_failure names "alert"'),
        ({"state_dir": "probes.py/state"}, 1, "locks", "state_dir"),
        ({"database_url": "sqlite:///probes.py"}, 1, "database", "not a database"),
        ({"database_url": "sqlite:///empty.db", "auto_migrate": False}, 1, "schema", "db upgrade"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_doctor_names_a_fault_and_its_remedy(project, settings, exit_code, check, words):
    project.write("empty.db", "")
    project.configure(**settings)

    assert words in faults(project, exit_code)[check]


@pytest.mark.any_database
def test_doctor_goes_on_after_a_problem(project, queue, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 51, 3))
    queue.add("echo")
    queue.publish("order.shipped", {})
    (project.path / ".queued" / "processor-a.lock").mkdir(parents=True)
    project.configure(rabbitmq={"url": f"amqp://a:hunter2@127.0.0.1:{free_port()}"})

    found = faults(project, 1)

    assert list(found) == ["locks", "broker", "processors", "tasks"]
    assert "processor-a.lock" in found["locks"]
    assert "hunter2" not in found["broker"]
    assert "1 message not yet sent" in found["tasks"]
    assert "1 message not yet sent" in project.invoke("status").stdout


@pytest.mark.postgresql_only
def test_doctor_names_a_transaction_that_holds_up_vacuum(project, queue, monkeypatch):
    monkeypatch.setattr(checks, "OLD_TRANSACTION_SECONDS", 0)
    queue.count()

    with project.engine.begin() as connection:
        pid, _ = connection.exec_driver_sql("SELECT pg_backend_pid(), txid_current()").one()

        assert f"pg_terminate_backend({pid})" in faults(project, 0)["transactions"]


@pytest.mark.every_database
def test_health_counts_a_long_wait_unless_it_is_meant(project, queue):
    queue.add("echo", run_category="mail")
    project.sql("UPDATE queue SET created = '2020-01-01 00:00:00'")
    probe = ("health", "--no-processor", "--max-wait", "1h")

    assert "no live processor" in project.invoke("health", exit_code=1).stdout
    assert '"mail" has waited' in project.invoke(*probe, exit_code=1).stdout
    project.invoke(*probe, "--category", "order:*", exit_code=0)
    queue.pause("mail")
    assert project.report(*probe) == {"healthy": True, "problems": [], "processors": 0}


@pytest.mark.any_database
def test_health_reports_a_database_that_is_away(project):
    project.configure(database_url=f"postgresql://queue@127.0.0.1:{free_port()}/shop")

    assert "Unhealthy: cannot reach" in project.invoke("health", exit_code=1).stdout


@pytest.mark.servers_only
@pytest.mark.parametrize(("option", "cause"), [("connect_timeout=x", "'x'"), ("hue=red", "hue")])
def test_doctor_names_a_bad_option_in_the_url(project, option, cause):
    url = f"{project.database_url}?{option}"

    done = project.invoke("--database-url", url, "doctor", exit_code=None)

    assert done.exit_code in (1, 78)
    assert cause in done.stdout.rpartition("problem")[2]
