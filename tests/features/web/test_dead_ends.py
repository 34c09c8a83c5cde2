"""The pages are current, give true reasons, and always lead on."""

import pytest

from queued import Fail, current_task, service, testing
from queued.config import load_config
from queued.web import context
from tests.support.dashboard import Visitor, add_failed

pytestmark = pytest.mark.usefixtures("no_services_yet")


def drain(project):
    with project._forgetting_imports():
        return testing.drain(project.queue, raise_errors=False, skip_delays=False)


def test_warnings_and_processors_never_come_from_the_cache(project, queue, visitor, monkeypatch):
    monkeypatch.setattr(context, "KEPT_PER_SECOND_SPENT", 10**6)
    queue.add_many([{"model": "block"}] * 9)
    processor = project.start()
    project.wait_for_start(1)
    assert "3 of 4 workers are idle" in visitor.open("/").text()

    project.sql("UPDATE queue SET last_processed = '2020-01-01 00:00:00'")
    assert "seems hung" in visitor.open("/").text()
    processor.kill()
    project.sql("UPDATE queue_processors SET expires = started")

    page = visitor.open("/").text()
    assert "gone silent" in page and "workers are idle" not in page


def test_the_schedules_are_those_that_the_processors_use(project, make_app):
    entry = {"cron": "0 3 * * *", "model": "echo", "timezone": "Asia/Tokyo"}
    project.configure(schedules={"import": entry})
    visitor = Visitor(make_app(project.queue))
    assert "03:00:00 JST" in visitor.open("/schedules").text()

    project.configure(schedules={"import": entry | {"cron": "0 4 * * *"}, "new": entry})
    project.drain()

    assert [row[0] for row in visitor.open("/schedules").rows()] == [
        "import Configured",
        "new Configured",
    ]
    assert "04:00:00 JST" in visitor.rows()[0][4]
    assert visitor.click("Run now new").confirm().text("#notice") == "Added task #1 for new."


def test_retry_failed_children_of_a_parent_that_still_waits(project, queue, visitor):
    @service("parent")
    def parent():
        current_task().add_child("fail", max_executions=1)
        current_task().add_child("echo", delay="1h")

    parent_id = queue.add(parent)
    drain(project)

    visitor.open(f"/tasks/{parent_id}").click("Retry failed children").confirm()

    assert visitor.text("#notice") == "Retried 1 task."
    assert queue.get(parent_id + 1).status == "Pending"


def test_retry_all_matching_gives_the_true_reason_and_an_offer(queue, visitor):
    task_id = queue.add("echo")
    queue.cancel(task_id)

    visitor.open("/tasks").click("Retry all matching")

    assert visitor.texts("main p")[0] == "The tasks that match are Cancelled."
    visitor.open("/retry" + visitor.page.find("a", string="Retry the Cancelled ones")["href"])
    visitor.confirm()
    assert queue.get(task_id).status == "Pending"
    assert "Only Error, Cancelled" in visitor.open("/retry?status=Pending").text()


def test_edit_and_retry_offers_to_drop_the_checkpoints(project, queue, visitor):
    @service("flow")
    def flow(payload):
        if (number := current_task().checkpoint("n", lambda: payload["n"])) == 1:
            raise Fail("one")
        return number

    task_id = queue.add(flow, {"n": 1})
    drain(project)

    assert "keeps its 1 checkpoint" in visitor.open(f"/tasks/{task_id}/edit").text("#kept")
    form, address = visitor.page, visitor.address
    visitor.confirm(payload='{"n": 2}', afresh="1")

    assert drain(project)[0].result == 2
    visitor.page, visitor.address = form, address
    visitor.confirm(payload='{"n": 2}', afresh="1")
    assert drain(project) == []


def test_edit_and_retry_offers_a_new_task_for_a_parent(project, queue, visitor):
    @service("parent")
    def parent(payload):
        current_task().add_child("fail", max_executions=1)

    project.configure(categories={"import": {"on_error": "hold"}})
    project.queue.config = load_config(project.config_file)
    task_id = queue.add(parent, {"n": 1}, break_on_child_fail=True, run_category="import")
    drain(project)

    assert "added 1 child" in visitor.open(f"/tasks/{task_id}/edit").text("#kept")
    visitor.confirm(payload='{"n": 2}', afresh="1")

    [new] = queue.list(status="Pending")
    assert (new.payload, new.run_category, new.break_on_child_fail) == ({"n": 2}, "import", True)
    assert drain(project)[0].id == new.id


def test_a_form_that_is_sent_twice_reports_one_success(project, visitor):
    visitor.open(f"/tasks/{add_failed(project)}/edit")
    form, address = visitor.page, visitor.address

    for _ in range(2):
        visitor.page, visitor.address = form, address
        assert visitor.confirm(payload='{"a": 1}').text("#notice.good").startswith("Edited task")


def test_a_task_that_starts_before_its_cancel_is_confirmed_can_be_stopped(project, queue, visitor):
    task_id = queue.add("block")
    visitor.open(f"/cancel?id={task_id}&selected=yes")
    project.start()
    project.wait_for_start(task_id)

    visitor.confirm()

    assert "#1 started meanwhile" in visitor.text("#notice.warn")
    visitor.confirm()
    project.wait_for(task_id, "Cancelled")


def test_bad_json_for_a_signal_gives_the_form_again(queue, visitor):
    token = visitor.open("/signal?signal=paid").page.select_one("[name=csrf_token]")["value"]
    typed = {"csrf_token": token, "value": "{oops", "reason": "by phone"}

    answer = visitor.client.post("/signal?signal=paid", data=typed)

    assert answer.status_code == 400
    assert ">{oops</textarea>" in answer.text and 'value="by phone"' in answer.text
    assert queue.signal("paid")


def test_going_back_from_a_confirmation_keeps_the_ticks(queue, visitor):
    queue.add_many([{"model": "echo"}] * 3)

    visitor.open("/cancel?id=1&id=3&selected=yes&back=/tasks").click("Go back")

    assert [box["value"] for box in visitor.page.select("[name=id][checked]")] == ["3", "1"]
    assert "ticked" not in visitor.page.select_one("[name=back]")["value"]


@pytest.mark.every_database
def test_a_categorys_page_has_its_tasks_in_order_and_what_blocks_it(project, queue, visitor):
    @service("label")
    def label():
        current_task().log.warning("calling the carrier")
        raise ConnectionError("no answer")

    queue.add_many({"model": "echo", "run_category": "order:7"} for _ in range(30))
    failed = queue.add(label, run_category="order:7")
    behind = queue.add("echo", run_category="order:7")
    queue.add("echo", run_category="order:70")
    drain(project)

    *_, first, second = visitor.open("/tasks/find?q=order:7").texts("article")

    assert f"#{failed} Error" in first and "calling the carrier" in first
    assert f"#{behind} Pending" in second and f"held by task {failed}" in second
    assert f"Task {failed} waits" in visitor.text("#waiting")
    assert visitor.click("Earlier").texts("article .row > a") == ["#1", "#2"]
