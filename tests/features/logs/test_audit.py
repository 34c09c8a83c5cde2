"""The audit trail says who changed the queue, and why."""

import pytest

from queued import InvalidInput
from queued.domain.audit import local_user
from tests.support.dashboard import MARKUP, Visitor, add_failed, open_app


def summary(entries):
    return [(each.action, each.subject, each.tasks) for each in entries[::-1]]


@pytest.mark.every_database
def test_each_command_records_who_what_and_why(project, queue):
    project.configure(limits={"api": {"rate": "1/s", "per": "category"}})
    task_id = queue.add("echo", run_category="order:7")
    commands = {
        ("cancel", task_id): ("cancel", "task 1", 1),
        ("edit", task_id, "--set", "a=1"): ("edit", "task 1", 1),
        ("retry", "--status", "cancelled"): ("retry", "tasks with status=Cancelled", 1),
        ("pause", "order:*"): ("pause", "order:*", 0),
        ("resume", "order:*"): ("resume", "order:*", 0),
        ("signal", "paid:7"): ("signal", "paid:7", 0),
        ("schedule", "a", "0 3 * * *", "echo", "--no-check"): (
            "schedule",
            "a: echo at 0 3 * * *",
            0,
        ),
        ("unschedule", "a"): ("unschedule", "a", 0),
        ("limit", "api", "--rate", "2/s"): ("set_limit", 'the limit "api" to 2/s', 0),
        ("limit", "api", "--reset"): ("reset_limit", 'the limit "api"', 0),
        ("cleanup", "--older-than", "2020-01-01"): (
            "cleanup",
            "what finished before 2020-01-01 00:00:00 UTC",
            0,
        ),
    }

    for command in commands:
        project.invoke(*command, "--reason", MARKUP)

    entries = queue.audit()
    assert summary(entries) == list(commands.values())
    assert {(each.by, each.reason) for each in entries} == {(local_user(), MARKUP)}
    assert queue.audit(task_id) == entries[-3:]
    assert queue.audit(limit=2, before=entries[0].id) == entries[1:3]
    assert [each["action"] for each in project.report("show", task_id)["audit"]] == [
        "cancel",
        "edit",
        "retry",
    ]
    assert project.invoke("audit", "--task", task_id).stdout.count(MARKUP) == 3
    visitor = Visitor(open_app(queue))
    assert len(visitor.open("/audit").rows()) == len(commands)
    assert [row[2] for row in visitor.open("/category?name=order:7").rows("#audit")] == [
        *("cancel", "edit", "retry", "pause", "resume")
    ]


def test_a_reload_is_recorded(project):
    project.start()
    project.invoke("reload", "--reason", "release 7")
    assert summary(project.queue.audit()) == [("reload", "all processors", 0)]


def test_python_records_only_when_asked_and_only_what_changes(queue):
    task_id = queue.add("echo")
    queue.pause("a")
    queue.pause("a", by="ops")
    queue.cancel(task_id, dry_run=True, by="ops")
    queue.retry(task_id, by="ops")
    for wrong in {"by": ""}, {"by": 7}, {"by": "ops", "reason": "x" * 1001}:
        with pytest.raises(InvalidInput):
            queue.cancel(task_id, **wrong)

    assert (queue.audit(), queue.get(task_id).status) == ([], "Pending")


@pytest.mark.every_database
def test_an_entry_commits_with_its_change_and_outlasts_its_tasks(project, queue):
    ids = queue.add_many([{"model": "echo"}] * 1200)
    with project.engine.connect() as connection:
        queue.cancel(ids[0], connection=connection, by="rolled back")
        connection.rollback()

    queue.cancel(all=True, by="ops")

    assert (
        summary(queue.audit()) == summary(queue.audit(ids[-1])) == [("cancel", "all tasks", 1200)]
    )
    queue.cleanup("0s")
    assert (len(queue.audit()), queue.audit(ids[-1])) == (1, [])


def test_the_dashboard_records_the_signed_in_user_and_the_typed_reason(project, queue):
    def authorize(environ):
        environ["REMOTE_USER"] = "night shift"
        return True

    task_id = add_failed(project)
    visitor = Visitor(open_app(queue, authorize=authorize))

    visitor.open(f"/tasks/{task_id}").click("Cancel", "main").confirm(reason="shipped by hand")

    assert visitor.rows("#audit")[0][1:] == ["night shift", "cancel", "task 1", "shipped by hand"]


def test_a_viewer_sees_no_button_and_changes_nothing(project, queue):
    task_id = add_failed(project)
    app = open_app(queue, authorize=lambda environ: environ.get("HTTP_X_ROLE", True))
    viewer, operator = Visitor(app), Visitor(app)
    viewer.client.environ_base["HTTP_X_ROLE"] = "read"
    viewer.client.set_cookie("queued_csrf", "token")

    assert viewer.open(f"/tasks/{task_id}").texts("main .button") == []
    assert "Retry" in operator.open(f"/tasks/{task_id}").texts("main .button")
    for rule in (each.rule for each in app.url_map.iter_rules() if "POST" in each.methods):
        address = rule.replace("<int:task_id>", str(task_id)) + f"?id={task_id}"
        assert viewer.client.post(address, data={"csrf_token": "token"}).status_code == 403
    assert queue.get(task_id).status == "Error"
