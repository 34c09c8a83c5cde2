import time
from datetime import UTC, datetime

import pytest

from tests.support.assertions import assert_clear_message

pytestmark = pytest.mark.any_database


@pytest.fixture(autouse=True)
def no_services(project):
    project.configure(imports=None)


def added(project, *args):
    return project.queue.get(int(project.invoke("add", *args).stdout))


def test_add_prints_the_id_of_a_task_with_every_option(project):
    task = added(
        project,
        *("shop.label", '{"order": 7}', "--category=order:7", "--priority=-2"),
        *("--at=2100-01-02T03:00:00+01:00", "--deadline=2101-01-01T00:00:00Z"),
        *("--max-executions=5", "--timeout=2m", "--unique=label-7", "--break-on-child-fail"),
        '--meta={"tenant": "a"}',
    )

    assert (task.model, task.payload, task.meta_data) == (
        "shop.label",
        {"order": 7},
        {"tenant": "a"},
    )
    assert (task.run_category, task.priority, task.unique_key) == ("order:7", -2, "label-7")
    assert (task.max_executions, task.timeout, task.break_on_child_fail) == (5, 120, True)
    assert task.run_at == datetime(2100, 1, 2, 2, tzinfo=UTC)
    assert task.deadline == datetime(2101, 1, 1, tzinfo=UTC)


def test_the_payload_is_optional_and_a_delay_is_a_duration(project):
    task = added(project, "shop.label", "--delay", "10m")

    assert task.payload == {}
    assert (task.run_at - task.created).total_seconds() == pytest.approx(600, abs=30)


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["{order: 7}"], "JSON"),
        (["[1]"], "object"),
        (['{"n": NaN}'], "NaN"),
        (["--meta", "{"], "JSON"),
        (["--delay", "soon"], "soon"),
        (["--at", "the day after"], "--at"),
        (["--priority", "high"], "--priority"),
        (["--category", "c" * 256], "255"),
        (["--prority", "1"], "--priority"),
        (["--delay", "1m", "--at", "2100-01-01"], "not both"),
        (["--unique-for", "1h"], "--unique KEY"),
        (["--delimiter", ";"], "--file"),
        (["{}", "--file", "-"], "not both"),
        (["--file", "-", "--unique", "k"], "first row"),
        (["--file", "-", "--wait"], "one task"),
        (["--file", "absent.csv"], "absent.csv"),
        (["--file", "."], "directory"),
        (["--file", "-", "--encoding", "klingon"], "klingon"),
        (["--file", "-", "--delimiter", "ab"], "one character"),
        (["--file", "-", "--columns", "a,a"], "--columns"),
        (["--config", "queued.toml"], "before the command"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_exits_2_and_adds_nothing(project, args, named):
    assert_clear_message(project.invoke("add", "echo", *args, exit_code=2), named)

    assert project.report("list") == []


def test_an_unknown_model_is_refused_with_the_near_match_unless_unchecked(project):
    project.configure(imports=["probes"])

    assert_clear_message(project.run("add", "ecko", exit_code=2), "ecko", "echo")
    project.run("add", "echo")
    project.invoke("add", "ecko", "--no-check")

    assert project.sql("SELECT model FROM queue ORDER BY id") == [("echo",), ("ecko",)]


def test_what_services_print_while_loading_stays_out_of_the_result(project):
    project.add_services("import os, probes; print('hello'); os.write(1, b'there')")

    assert project.invoke("add", "echo").stdout == "1\n"


@pytest.mark.parametrize("source", ["raise RuntimeError", "import os; os._exit(3)"])
def test_services_that_cannot_load_exit_78_and_name_the_way_round(project, source):
    project.add_services(source)

    assert_clear_message(project.invoke("add", "echo", exit_code=78), "--no-check")


def test_a_twin_prints_the_id_of_the_task_that_holds_the_key(project):
    args = ("add", "echo", "--unique", "k", "--unique-for", "1h")

    assert project.report(*args) == project.report(*args) == {"id": 1}


def test_a_dry_run_prints_the_payload_and_adds_nothing(project):
    assert project.invoke("add", "echo", '{"a": 1}', "--dry-run").stdout == '{"a":1}\n'
    assert project.queue.count() == 0


@pytest.fixture
def machine_zone(monkeypatch):
    def move(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()

    yield move
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("zone", "args", "hour"),
    [
        ("UTC", ["2100-01-02 03:00"], 3),
        ("UTC", ["2 Jan 2100 3am", "--timezone", "Europe/Paris"], 2),
        ("Asia/Tokyo", ["2100/01/02 03:00", "--timezone", "UTC"], 3),
    ],
)
def test_a_time_without_an_offset_is_stated_in_utc(project, machine_zone, zone, args, hour):
    machine_zone(zone)

    done = project.invoke("add", "echo", "--at", *args)

    assert project.queue.get(1).run_at == datetime(2100, 1, 2, hour, tzinfo=UTC)
    assert f"2100-01-02 0{hour}:00:00 UTC" in done.stderr


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["2100-01-02 03:00"], ["--timezone", "+09:00"]),
        (["01/02/2100 03:00Z"], ["two ways"]),
        (["2100-01-02 03:00 IST"], ["abbreviation"]),
        (["2036-10-26 02:30", "--timezone", "Europe/Paris"], ["repeat", "+02:00"]),
        (["2036-03-30 02:30", "--timezone", "Europe/Paris"], ["skip"]),
        (["2100-01-02", "--timezone", "Europe/Pariss"], ['"Europe/Paris"']),
    ],
    ids=str,
)
def test_a_time_that_could_be_two_instants_is_refused(project, machine_zone, args, words):
    machine_zone("Asia/Tokyo")

    done = project.invoke("add", "echo", "--deadline", *args, exit_code=2)

    assert_clear_message(done, "--deadline", *words)
