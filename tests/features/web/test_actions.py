import pytest

from queued.web.actions import DRY_RUN_LIMIT
from tests.support.dashboard import add_failed


def statuses(queue):
    return [task.status for task in queue.list()]


def test_retry_these_covers_one_group_of_errors(project, queue, visitor):
    for model, kind in ("a", "Timeout"), ("a", "Timeout"), ("a", "KeyError"), ("b", "Timeout"):
        add_failed(project, model, kind)

    visitor.open("/errors").click("Retry these Timeout in a")
    assert visitor.text("h1") == "Retry 2 tasks?"
    assert statuses(queue) == ["Error"] * 4
    visitor.confirm()

    assert statuses(queue) == ["Pending", "Pending", "Error", "Error"]
    assert (visitor.address, visitor.text("#notice")) == ("/errors", "Retried 2 tasks.")
    assert len(visitor.rows()) == 2
    assert visitor.open("/errors").text("#notice") == ""


@pytest.mark.parametrize("count", [2, DRY_RUN_LIMIT + 1])
def test_tasks_added_after_the_question_are_not_cancelled(queue, visitor, count):
    queue.add_many([{"model": "echo", "run_category": "a"}] * count)
    elsewhere = queue.add("echo", run_category="b")

    visitor.open("/tasks?category=a").click("Cancel all matching")
    assert visitor.text("h1") == f"Cancel {count:,} tasks?"
    later = queue.add("echo", run_category="a")
    visitor.confirm()

    assert [task.id for task in queue.list(status="Pending")] == [elsewhere, later]
    assert visitor.address == "/tasks?category=a"


@pytest.mark.any_database
def test_retry_all_matching_repeats_finished_work_only_if_the_filter_names_it(
    project, queue, visitor
):
    add_failed(project)
    queue.cancel(queue.add("echo"))

    visitor.open("/tasks").click("Retry all matching").confirm()
    assert statuses(queue) == ["Pending", "Cancelled"]
    assert visitor.open("/retry?status=pending").text("h1") == "Nothing to retry"
    visitor.open("/tasks?status=cancelled").click("Retry all matching").confirm()
    assert statuses(queue) == ["Pending", "Pending"]


@pytest.mark.any_database
def test_one_task_is_cancelled_and_retried_from_its_page(queue, visitor):
    queue.add_many([{"model": "echo"}] * 2)

    visitor.open("/tasks/2").click("Cancel").confirm()
    assert statuses(queue) == ["Pending", "Cancelled"]
    visitor.click("Retry").confirm()
    assert statuses(queue) == ["Pending", "Pending"]
    assert (visitor.address, visitor.text("#notice")) == ("/tasks/2", "Retried 1 task.")


@pytest.mark.any_database
def test_a_selection_that_is_empty_or_misspelt_is_not_taken_for_everything(project, queue, visitor):
    add_failed(project)
    queue.add("echo")

    assert visitor.open("/cancel?selected=yes").text("h1") == "No task is selected"
    assert not visitor.page.select("main button")
    assert 'did you mean "category"?' in visitor.open("/cancel?catgory=a", 400).text()
    assert "not a task id" in visitor.open("/cancel?id=", 400).text()
    assert "Deleted meanwhile: #9." in visitor.open("/cancel?id=1&id=9").text()
    assert visitor.open("/retry?id=1&id=2").text("h1") == "Retry 1 task?"
    assert "since they were shown: #2 (Pending)." in visitor.text()


def test_a_category_is_paused_and_resumed_from_the_overview(queue, visitor):
    queue.add_many({"model": "echo", "run_category": name} for name in "aab")

    visitor.open("/").click("Pause a", within="tbody")
    assert "2 pending tasks" in visitor.text()
    visitor.confirm()
    assert queue.paused() == ["a"]
    assert [row[1] for row in visitor.rows("#categories")] == ["Paused", "Open"]

    visitor.click("Resume a", within="tbody").confirm()
    assert queue.paused() == []


@pytest.mark.any_database
def test_pauses_in_bulk(queue, visitor):
    queue.pause("order:1")

    visitor.open("/pause?category=order:*").confirm()
    assert (
        "stays paused until you resume order:*" in visitor.open("/resume?category=order:1").text()
    )
    assert visitor.open("/resume?category=order:2").text("h1") == "Nothing to resume"
    visitor.open("/").click("Resume all")
    assert "This lifts 2 pauses: order:*, order:1." in visitor.text()
    visitor.confirm()

    assert queue.paused() == []
