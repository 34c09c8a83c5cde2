"""`list`, `count`, `errors` and `status`, on rows that are written directly."""

import uuid
from datetime import UTC, datetime, timedelta

import pytest

from queued import InvalidInput, TaskNotFound, WaitTimeout


@pytest.fixture
def names(project, queue):
    """Five tasks, by id."""
    rows = {
        "old": ("label", "order:1", "Complete", None, None),
        "paper": ("label", "order:2", "Error", "ValueError", "Out of PAPER: 100%\nTraceback"),
        "ink": ("label", "order_2", "Error", "ValueError", "out of ink"),
        "smtp": ("mail", "mail", "Error", "OSError", "refused"),
        "child": ("mail", "Order:3", "Pending", None, None),
    }
    ids = {}
    for name, (model, category, status, kind, error) in rows.items():
        ids[name] = queue.add(model, {"name": name}, run_category=category)
        change = "UPDATE queue SET status = :status, error_type = :kind, error = :error"
        project.sql(f"{change} WHERE id = {ids[name]}", status=status, kind=kind, error=error)
    project.sql(f"UPDATE queue SET created = '2020-01-01' WHERE id <= {ids['paper']}")
    project.sql(f"UPDATE queue SET finished = CURRENT_TIMESTAMP WHERE id = {ids['paper']}")
    project.sql(f"UPDATE queue SET run_at = '2100-01-01' WHERE id = {ids['ink']}")
    project.sql(f"UPDATE queue SET last_processed = '2099-01-01' WHERE id = {ids['ink']}")
    project.sql(f"UPDATE queue SET parent_id = {ids['old']} WHERE id = {ids['child']}")
    return ids


def test_each_filter_selects_in_list_and_in_count(queue, names):
    cases = [
        ({}, "old paper ink smtp child"),
        ({"status": "eRRor"}, "paper ink smtp"),
        ({"status": ["complete", "Pending"]}, "old child"),
        ({"category": "order:*"}, "old paper"),
        ({"category": "order_*"}, "ink"),
        ({"category": "order"}, ""),
        ({"category": "*"}, "old paper ink smtp child"),
        ({"model": "mail", "status": "Error"}, "smtp"),
        ({"error_type": "ValueError"}, "paper ink"),
        ({"error": "out of paper"}, "paper"),
        ({"error": "%"}, "paper"),
        ({"error": "' OR ''='"}, ""),
        ({"parent": names["old"]}, "child"),
        ({"since": "1d"}, "paper ink smtp child"),
        ({"since": "2019-12-31"}, "old paper ink smtp child"),
        ({"after": names["old"], "before": names["smtp"]}, "paper ink"),
    ]
    for filters, wanted in cases:
        assert [task.payload["name"] for task in queue.list(**filters)] == wanted.split(), filters
        assert queue.count(**filters) == len(wanted.split())


def test_list_pages_in_both_directions(queue, names):
    ids = list(names.values())

    assert [task.id for task in queue.list(limit=2, after=ids[0])] == ids[1:3]
    assert [task.id for task in queue.list(limit=2, newest_first=True)] == [ids[4], ids[3]]
    assert [task.id for task in queue.list(newest_first=True, before=ids[2])] == [ids[1], ids[0]]


def test_a_brief_list_leaves_out_what_can_be_large(project, queue):
    queue.add("echo", {"n": 1}, meta_data={"n": 2})
    project.sql("UPDATE queue SET result = '3', error = :long", long="x" * 9000)

    [task] = queue.list(brief=True)

    assert (task.payload, task.meta_data, task.result, len(task.error)) == ({}, {}, None, 500)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"status": "Failed"}, "Pending, Processing"),
        ({"catgory": "a"}, '"category"'),
        ({"run_category": "a"}, '"category"'),
        ({"since": "30"}, "30d"),
        ({"parent": "7"}, "task id"),
        ({"error": 7}, "error"),
        ({"status": 7}, "not a status"),
        ({"limit": -1}, "limit"),
    ],
    ids=str,
)
@pytest.mark.any_database
def test_a_wrong_filter_is_refused_with_the_remedy(queue, arguments, named):
    with pytest.raises(InvalidInput, match=named):
        queue.list(**arguments)


def test_errors_are_grouped_largest_first(queue, names):
    groups = [
        (g.model, g.error_type, g.count, g.final, g.last_id, g.message) for g in queue.errors()
    ]

    assert groups == [
        ("label", "ValueError", 2, 1, names["ink"], "out of ink"),
        ("mail", "OSError", 1, 1, names["smtp"], "refused"),
    ]
    assert [group.message for group in queue.errors(category="order:*")] == ["Out of PAPER: 100%"]
    assert len(queue.errors(limit=1)) == 1


@pytest.mark.any_database
def test_rows_with_bytes_or_text_that_is_not_utf8_can_be_read_and_steered(project, queue):
    broken = "CAST(x'636166e9' AS TEXT)"
    with project.engine.begin() as connection:
        connection.exec_driver_sql(
            "INSERT INTO queue (model, run_category, status, payload, meta_data, result, error)"
            f" VALUES ({broken}, {broken}, 'Error', x'7b7d', {broken}, x'ff', x'ff')"
        )
    [task] = queue.list()

    assert [group.count for group in queue.errors()] == [1]
    assert queue.retry(all=True).ids == [task.id]
    assert queue.details(task.id).waiting_for.reason == "no_processor"
    assert [line.counts["Pending"] for line in queue.status().categories] == [1]
    assert queue.cancel(all=True).ids == [task.id]


def test_a_missing_task_is_named(queue):
    for method in (queue.history, queue.details, queue.wait):
        with pytest.raises(TaskNotFound, match="987654"):
            method(987654)


def test_wait_gives_up_and_leaves_the_task(queue):
    task_id = queue.add("echo")

    with pytest.raises(WaitTimeout, match=f"queue show {task_id}"):
        queue.wait(task_id, timeout=0)

    assert queue.get(task_id).status == "Pending"


def lines(status):
    return {
        line.run_category: (line.categories, line.counts["Pending"]) for line in status.categories
    }


def add_to(queue, categories):
    queue.add_many({"model": "echo", "run_category": name} for name in categories)


def test_status_counts_each_status(queue, names):
    [line] = queue.status("order:2").categories

    assert line.counts == {"Pending": 0, "Processing": 0, "Complete": 0, "Error": 1, "Cancelled": 0}


def test_status_folds_many_categories_with_one_prefix(queue):
    add_to(queue, [*(f"order:{n}" for n in range(300)), *(f"user-{n}" for n in range(11))])
    add_to(queue, ["order:1", "mail", "held:eu", "held:us"])

    assert lines(queue.status()) == {
        "order:*": (300, 301),
        "user-*": (11, 11),
        "mail": (1, 1),
        "held:eu": (1, 1),
        "held:us": (1, 1),
    }
    assert lines(queue.status("order:1*")) == {"order:1*": (111, 112)}
    assert len(queue.status("order:*", fold=False).categories) == 300
    assert lines(queue.status(fold="configured")) == {"held:*": (2, 2), "other": (312, 313)}


def test_status_stays_short_when_names_have_nothing_in_common(queue):
    add_to(queue, [*(f"{uuid.uuid4()}:x" for _ in range(500)), "mail", "mail"])

    shown = lines(queue.status())

    assert (len(shown), shown["mail"]) == (100, (1, 2))
    assert [sum(column) for column in zip(*shown.values(), strict=True)] == [501, 502]


def test_the_oldest_wait_runs_from_when_a_task_became_due(project, queue):
    ago = {hours: datetime.now(UTC) - timedelta(hours=hours) for hours in (1, 5)}
    queue.add("echo", run_category="plain")
    queue.add("echo", run_category="overdue", run_at=ago[1])
    queue.add("echo", run_category="later", delay="1h")
    queue.cancel(queue.add("echo", run_category="done"))
    zone = "" if project.engine.name == "mysql" else "+00:00"
    project.sql("UPDATE queue SET created = :then", then=f"{ago[5]:%Y-%m-%d %H:%M:%S}{zone}")

    waits = {line.run_category: line.oldest_wait for line in queue.status().categories}

    hour = pytest.approx(3600, abs=300)
    assert waits == {
        "plain": pytest.approx(18000, abs=300),
        "overdue": hour,
        "later": None,
        "done": None,
    }


def test_status_marks_what_is_paused_or_closed_and_what_nobody_serves(queue):
    add_to(queue, ["mail", "shut", "import:1", "other"])
    queue.pause("mail")
    queue.pause("import:*")

    status = queue.status()

    marks = {line.run_category: (line.paused, bool(line.opens_at)) for line in status.categories}
    assert marks == {
        "mail": (1, False),
        "import:1": (1, False),
        "shut": (0, True),
        "other": (0, False),
    }
    assert status.paused == ["import:*", "mail"]
    assert status.notes == ['No live processor serves "other"; start `queue processor`.']


def test_a_published_message_waits_for_a_processor(project, queue):
    message_id = queue.publish("order.placed", {"order": 7})

    assert queue.status().unsent_messages == 1
    assert project.sql("SELECT message_id, routing_key, body FROM queue_outbox") == [
        (message_id, "order.placed", '{"order":7}')
    ]


def test_cleanup_counts_before_it_deletes(project, queue):
    old, recent, _ = queue.add_many([{"model": "echo"}] * 3)
    queue.cancel([old, recent])
    project.sql("UPDATE queue SET created = '2020-01-01'")
    project.sql(f"UPDATE queue SET finished = '2020-01-02' WHERE id = {old}")

    assert (queue.cleanup("6 months ago", dry_run=True), queue.count()) == (1, 3)
    assert (queue.cleanup("6 months ago"), queue.count()) == (1, 2)
    assert queue.count(before=recent) == 0
