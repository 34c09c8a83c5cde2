"""`queue db import`."""

import json
import tracemalloc
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from queued import testing
from queued.store.importing import copying, source
from tests.support.old_tables import create_flat_table, create_table, create_tree_table

JOB = """
    class Job:
        def run(self, task):
            self.note(task)

        def child_tasks_completed(self, task):
            self.note(task)
            return {status: count for status, count in task.child_counts.items() if count}

        def cleanup(self, task):
            self.note(task)

        def note(self, task):
            with open(__file__ + ".steps", "a") as file:
                print(task.meta_data["name"], task.step, file=file)
"""


@pytest.fixture(autouse=True)
def short_pages(monkeypatch):
    """So that a few rows cross pages."""
    monkeypatch.setattr(source, "PAGE_ROWS", 3)


def tasks_of(project):
    return sorted(project.queue.list(), key=lambda task: task.id)


def named(name, **columns):
    return {"meta_data": json.dumps({"name": name}), **columns}


def waiting(name, **columns):
    return named(name, status="processing", executed=1, times_executed=1, **columns)


def refusal(project, *args, exit_code=2):
    return project.invoke("db", "import", *args, exit_code=exit_code).stderr


@pytest.mark.every_database
def test_unfinished_rows_are_copied_in_order_with_their_trials(project):
    model = r"App\Services\Étiquette🙂"
    create_flat_table(
        project,
        [
            {"id": 9, "payload": '{"n": 12345678901234567890123, "text": "\'é\' 100%"}'},
            {"id": 2, "payload": "[]", "status": "Processing", "number_of_trials": 2},
            {"id": 3, "payload": "junk", "status": "Complete"},
            {"id": 4, "status": "Error"},
            {"id": 5, "payload": "null", "status": "PENDING", "run_category": None, "model": model},
        ],
    )
    before = project.sql("SELECT * FROM tasks ORDER BY id")

    report = project.report("db", "import", "tasks")

    assert [
        (t.status, t.model, t.run_category, t.number_of_trials, t.payload)
        for t in tasks_of(project)
    ] == [
        ("Pending", "echo", "a", 2, {}),
        ("Pending", model, "default", 0, {}),
        ("Pending", "echo", "a", 0, {"n": 12345678901234567890123, "text": "'é' 100%"}),
    ]
    assert (report["copied"], report["interrupted"], report["left_failed"]) == (3, 1, 1)
    assert report["models"] == {"echo": 2, model: 1}
    assert project.sql("SELECT * FROM tasks ORDER BY id") == before


def test_a_dry_run_does_not_even_create_the_tables(project):
    create_flat_table(project, [{}])

    assert "Would copy 1 task " in project.invoke("db", "import", "tasks", "--dry-run").stdout
    assert sa.inspect(project.engine).get_table_names() == ["tasks"]


@pytest.mark.every_database
def test_nothing_is_copied_twice_even_after_a_cleanup(project):
    create_flat_table(project, [{}] * 4)
    project.invoke("db", "import", "tasks")
    testing.drain(project.queue)
    project.sql("DELETE FROM queue")
    project.sql("""INSERT INTO tasks (id, model, status) VALUES (0, 'late', 'Pending')""")

    schema = sa.inspect(project.engine).default_schema_name
    assert project.report("db", "import", "tasks", "--dry-run")["copied"] == 1
    report = project.report("db", "import", f"{schema}.TASKS")

    assert (report["copied"], report["copied_before"]) == (1, 4)
    assert [task.model for task in tasks_of(project)] == ["late"]


@pytest.mark.every_database
def test_imports_at_the_same_time_copy_each_row_once(project):
    create_flat_table(project, [{}] * 2000)

    imports = [project.spawn("db", "import", "tasks") for _ in range(2)]

    assert [each.wait() for each in imports] == [0, 0]
    assert project.sql("SELECT count(*) FROM queue") == [(2000,)]


@pytest.mark.every_database
def test_a_failure_half_way_leaves_nothing(project, monkeypatch):
    create_flat_table(project, [{}] * 7)

    with monkeypatch.context() as patch:
        patch.setattr(copying._Writer, "resume_parents", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            project.invoke("db", "import", "tasks")

    assert tasks_of(project) == []
    assert project.report("db", "import", "tasks")["copied"] == 7


@pytest.mark.also_on_mysql
def test_trees_go_on_where_they_were(project):
    project.write("old_jobs.py", JOB)
    project.configure(services={"job": {"target": "old_jobs:Job"}})
    create_tree_table(
        project,
        [
            waiting("first", queue_group="import"),
            named("second", queue_group="import"),
            named("done", parent_id=1, status="done", executed=1),
            named("failed", parent_id=1, status="failed", executed=1),
            named("abandoned", parent_id=4),
            waiting("middle", parent_id=1),
            named("leaf", parent_id=6, queue_group="import", times_executed=4),
            named("old root", status="done"),
            named("old child", status="done", parent_id=8),
            named("broken", status="failed"),
            named("never runs", parent_id=10),
            named("orphan", status="done", parent_id=99),
            waiting("childless", queue_group="import"),
        ],
    )

    report = project.report("db", "import", "tasks")
    project.drain()

    assert (project.path / "old_jobs.py.steps").read_text().splitlines() == [
        f"{name} {step}"
        for name in ("leaf", "middle", "first", "second", "childless")
        for step in ("run", "child_tasks_completed", "cleanup")
        if step != "run" or name in ("leaf", "second")
    ]
    tasks = {task.meta_data["name"]: task for task in tasks_of(project)}
    assert tasks["first"].result == {"Complete": 2, "Error": 1}
    assert tasks["first"].child_failed
    assert (tasks["leaf"].parent_id, tasks["leaf"].number_of_trials) == (tasks["middle"].id, 5)
    assert tasks["abandoned"].status == "Cancelled"
    assert {task.run_category for task in tasks.values()} == {"import"}
    assert (len(tasks), report["copied"], report["left_below_failed"]) == (8, 8, 1)


def test_unusual_trees_are_copied_whole(project):
    create_tree_table(
        project,
        [
            named("older than its parent", parent_id=7),
            named("done root", status="done"),
            named("replayed", parent_id=2),
            waiting("strict", break_on_child_fail=1, parent_id=0),
            named("failed", parent_id=4, status="failed"),
            named("sibling", parent_id=4),
            waiting("young parent"),
        ],
    )

    assert project.report("db", "import", "tasks", "--dry-run")["copied"] == 7
    project.invoke("db", "import", "tasks")
    project.sql(
        "INSERT INTO tasks (id, parent_id, status, task_worker_class) VALUES (8, 1, 'pending', 'x')"
    )
    project.invoke("db", "import", "tasks")

    names = {task.id: task.meta_data.get("name") for task in tasks_of(project)}
    assert [(names[t.id], names.get(t.parent_id), t.status) for t in tasks_of(project)] == [
        ("young parent", None, "Processing"),
        ("older than its parent", "young parent", "Pending"),
        ("done root", None, "Complete"),
        ("replayed", "done root", "Pending"),
        ("strict", None, "Error"),
        ("failed", "strict", "Error"),
        ("sibling", "strict", "Cancelled"),
        (None, "older than its parent", "Pending"),
    ]


@pytest.mark.every_database
def test_a_deadline_is_read_in_the_given_zone(project):
    summer, repeated = datetime(2041, 7, 1, 12), datetime(2041, 10, 27, 2, 30)
    create_tree_table(
        project, [{"timeout": summer, "created": datetime(2020, 1, 1, 12)}, {"timeout": repeated}]
    )

    assert "--timezone" in refusal(project, "tasks")
    project.invoke("db", "import", "tasks", "--timezone", "Europe/Paris")

    first, second = tasks_of(project)
    assert (first.deadline, first.timeout) == (datetime(2041, 7, 1, 10, tzinfo=UTC), None)
    assert (first.created, first.max_executions) == (datetime(2020, 1, 1, 11, tzinfo=UTC), 0)
    assert second.deadline == datetime(2041, 10, 27, 1, 30, tzinfo=UTC)


@pytest.mark.also_on_mysql
def test_columns_can_have_any_names_and_types(project):
    columns = {
        "Job Class": sa.String(64),
        "order": sa.JSON,
        "state": sa.Enum("pending", "done", name="old_state"),
        "meta_data": sa.LargeBinary,
        "available_at": sa.BigInteger,
        "priority": sa.Integer,
        "timeout": sa.Integer,
    }
    row = dict(zip(columns, ["echo", {"n": 1}, "pending", b'{"m": 2}', 4e9, 3, 30], strict=True))
    create_table(project, "Old Jobs", columns, [row, row | {"state": "done"}])
    pairs = "model=job class", "payload=order", "status=state", "run_at=available_at", "priority="

    assert "--column model=" in refusal(project, "Old Jobs")
    done = project.invoke("db", "import", "Old Jobs", *(f"--column={pair}" for pair in pairs))

    [task] = tasks_of(project)
    assert (task.model, task.payload, task.meta_data) == ("echo", {"n": 1}, {"m": 2})
    assert (task.run_at.timestamp(), task.priority, task.timeout) == (4e9, 0, None)
    assert "not read: priority, timeout" in done.stderr


@pytest.mark.mariadb_only
@pytest.mark.also_on_mysql
def test_the_types_of_an_old_mysql_table_are_read(project):
    project.sql("""
        CREATE TABLE jobs (
            id BIGINT UNSIGNED PRIMARY KEY, class VARCHAR(64), status ENUM('pending', 'done'),
            payload MEDIUMTEXT, break_on_child_fail BIT(1), run_at DATETIME NOT NULL
        ) ENGINE = MyISAM CHARSET = latin1
    """)
    project.sql("""
        INSERT IGNORE INTO jobs VALUES (1, 'Étiquette', 'pending', '{"é": 1}', 1, '0000-00-00')
    """)

    project.invoke("db", "import", "jobs", "--column", "model=class")

    [task] = tasks_of(project)
    assert (task.model, task.payload) == ("Étiquette", {"é": 1})
    assert (task.break_on_child_fail, task.run_at) == (True, None)


def test_each_bad_row_is_named_with_its_remedy_and_nothing_is_copied(project):
    bad = {
        2: ({"meta_data": 'a:1:{s:1:"n";i:1;}'}, "serialize(); rewrite it with json_encode"),
        3: ({"status": "stuck"}, "'stuck' is unknown; change it to pending"),
        4: ({"parent_id": 99}, "its parent 99 is missing; set parent_id to NULL"),
        5: ({"parent_id": 5}, "form a loop"),
        6: ({"meta_data": "[1]"}, "meta_data must be a JSON object"),
        7: ({"meta_data": '{"cut'}, "meta_data is not valid JSON"),
        8: ({"task_worker_class": None}, "task_worker_class must be text"),
        9: ({"times_executed": -1}, "times_executed must be a whole number from 0"),
        10: ({"executed": 2}, "executed must be 0 or 1"),
        11: ({"timeout": datetime(1901, 1, 1)}, "not a time from 1970"),
    }
    create_tree_table(project, [{}, *(row for row, _ in bad.values()), *[{"status": None}] * 15])

    message = refusal(project, "tasks", "--timezone", "UTC")

    lines = dict(line.strip().split(": ", 1) for line in message.splitlines()[1:-1])
    assert [id_ for id_, (_, cause) in bad.items() if cause not in lines[f"row {id_}"]] == []
    assert "nothing was copied, because of 25 rows" in message
    assert message.endswith("and 5 more\n")
    assert tasks_of(project) == []


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["task"], 'did you mean "tasks"'),
        (["nowhere.tasks"], 'no schema "nowhere"'),
        (["queue"], "queued's own table"),
        (["tasks", "--column", "model"], "not OURS=THEIRS"),
        (["tasks", "--column", "modle=model"], 'did you mean "model"'),
        (["tasks", "--column", "payload=data"], 'no column "data"'),
        (["tasks", "--column", "id=model"], "not an integer column"),
        (["tasks", "--column", "id=number_of_trials"], "NULL or repeated"),
        (["tasks", "--column", "status=model", "--column", "status="], "twice"),
        (["tasks", "--timezone", "Paris"], "not a time zone"),
    ],
)
def test_a_wrong_argument_is_explained(project, args, message):
    create_flat_table(project, [{}, {}])
    project.invoke("db", "upgrade")

    assert message in refusal(project, *args)


@pytest.mark.every_database
def test_the_old_table_may_be_called_queue(project, database):
    create_flat_table(project, [{"payload": '{"n": 1}'}], name="queue")

    assert "RENAME TO old_queue" in refusal(project, "queue", exit_code=78)
    if database == "sqlite":
        project.sql("ALTER TABLE queue RENAME TO old_queue")
        project.invoke("db", "import", "old_queue")
    else:
        project.configure(schema=f"{project.engine.url.database}_ours")
        project.invoke("db", "import", "queue")
        assert project.sql("SELECT status FROM queue") == [("Pending",)]

    assert [task.result for task in testing.drain(project.queue)] == [{"n": 1}]


@pytest.mark.any_database
def test_memory_does_not_grow_with_the_table(project, monkeypatch):
    monkeypatch.setattr(source, "PAGE_ROWS", 100)

    def peak(count):
        rows = [waiting("root"), *[named("child", parent_id=1)] * count]
        create_tree_table(project, rows, name=f"tasks_{count}")
        tracemalloc.start()
        try:
            assert project.report("db", "import", f"tasks_{count}")["copied"] == count + 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # This one pays for the imports of modules.
    assert peak(8000) < 1.5 * peak(800)
