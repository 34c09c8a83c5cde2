"""Pages show tasks as they are, and an action changes only what its confirmation showed."""

import pytest

from tests.features.trees.forest import SCRIPTED, hooked, plain
from tests.support.dashboard import Visitor, add_failed


@pytest.mark.parametrize("address", ["/retry?id=1", "/retry?status=Error"])
def test_a_confirmation_that_is_sent_again_changes_nothing(project, queue, visitor, address):
    queue.add("fail", max_executions=1)
    project.drain()
    question = visitor.open(address).page
    assert visitor.confirm().text("#notice") == "Retried 1 task."
    project.drain()

    visitor.address, visitor.page = address, question

    assert visitor.confirm().text("#notice").startswith("Retried 0 tasks.")
    assert (queue.get(1).status, queue.get(1).number_of_trials) == ("Error", 2)


def test_ticked_tasks_that_succeeded_or_were_deleted_are_left_out(project, queue, visitor):
    for _ in range(3):
        add_failed(project)
    visitor.open("/retry?id=3&id=2&id=1")
    project.sql("UPDATE queue SET status = 'Complete' WHERE id = 1")
    project.sql("DELETE FROM queue WHERE id = 2")

    notice = visitor.confirm().text("#notice")

    assert notice.startswith("Retried 1 task. Deleted meanwhile: #2. Left alone")
    assert [task.status for task in queue.list()] == ["Complete", "Pending"]


@pytest.mark.any_database
def test_the_button_of_a_page_from_before_a_success_does_not_repeat_it(project, queue, visitor):
    add_failed(project)
    visitor.open("/tasks/1")
    queue.retry(1)
    project.drain()

    assert visitor.click("Retry").text("h1") == "Nothing to retry"
    assert "Already succeeded" in visitor.open("/tasks/1").click("Run again").text()


@pytest.mark.any_database
def test_trees_say_what_a_cancel_ends_and_offer_to_retry_a_parent(project, queue, visitor):
    project.add_services(SCRIPTED, module="scripted")
    later = [plain(name, delay=3600) for name in "ab"]
    queue.add_many([hooked("sum", plain("bad", run="fail"))])
    project.drain()
    queue.add_many([plain("brittle", *later, break_on_child_fail=True)])
    project.drain()

    assert "ends the whole tree: #3 failing" in visitor.open("/cancel?id=4").text()
    assert "and 1 more task cancelled" in visitor.text()
    assert "retry it too: #1." in visitor.open("/tasks/2").click("Retry").confirm().text("#notice")
    project.drain()
    visitor.open("/tasks/2").click("Retry the parent").confirm()
    project.drain()
    hooks = project.journal("child_tasks_completed")
    assert [each["child_failed"] for each in hooks] == [True, False]
    assert not visitor.open("/tasks/2").text("#ended-parent")


def test_a_new_trial_has_no_progress_and_a_pending_cancel_shows(project, queue, visitor):
    queue.add("block")
    project.sql("UPDATE queue SET number_of_trials = 1, progress_done = 7, progress_total = 9")
    project.start()
    project.wait_for(1, "Processing")
    assert not visitor.open("/tasks/1").text("#progress, #stopping")

    project.processes[-1].popen.kill()
    project.processes[-1].popen.wait()
    queue.cancel(1)

    assert "Cancel requested" in visitor.open("/tasks/1").text("#stopping")
    assert "requested" in project.invoke("show", 1).stdout


def test_a_held_category_leads_to_its_holder(project, make_app):
    project.configure(categories={"order:*": {"on_error": "hold"}})
    names = [f"order:{n}" for n in (1, 1, 1, *range(2, 120))]
    project.queue.add_many({"model": "echo", "run_category": name} for name in names)
    snooze = "UPDATE queue SET holds = true, run_at = '2999-01-01 00:00:00' WHERE id = :id"
    project.sql(snooze, id=1)
    visitor = Visitor(make_app(project.queue))

    visitor.open("/").click("1 held")
    assert (visitor.address, "due behind it: 2." in visitor.text("#blocks")) == ("/tasks/1", True)
    assert "due behind it: 2" in " ".join(project.invoke("show", 1).stdout.split())

    project.sql(snooze, id=121)
    visitor = Visitor(make_app(project.queue))
    rows = visitor.open("/").click("2 held").rows("#categories")
    assert [row[:2] for row in rows] == [["order:1", "Held"], ["order:119", "Held"]]
    assert len(visitor.open("/").click("119 categories").rows("#categories")) == 100
    assert len(visitor.open("/" + visitor.page.select_one("[rel=next]")["href"]).rows()) == 19


def test_a_pause_counts_retries_and_takes_a_starred_name_alone(project, queue, visitor):
    for name in "a*", "a*", "ab":
        add_failed(project, run_category=name)
    project.sql("UPDATE queue SET run_at = '2999-01-01 00:00:00' WHERE id <> 2")

    assert visitor.open("/").click("a*", within="tbody").ids() == [2, 1]
    assert visitor.open("/").click("Pause a*").text("h1") == "Pause a* alone?"
    assert "1 pending task (of which 1 to be retried)" in visitor.text()
    visitor.confirm()
    assert [row[1] for row in visitor.rows("#categories")] == ["Paused", "Open"]


def test_numbers_are_shown_as_stored(project, queue, visitor):
    numbers = ["1e400", "1" * 30, "0." + "1" * 30, "1.10", "-0", "1E-400"]
    text = f'{{"n": [{", ".join(numbers)}]}}'
    queue.add("echo")
    project.sql("UPDATE queue SET payload = :text, meta_data = :text, result = :text", text=text)

    for name in "payload", "meta_data", "result":
        shown = visitor.open("/tasks/1").text(f"#{name} pre")
        assert shown.replace(" ", "") == text.replace(" ", "")
        assert visitor.client.get(f"/tasks/1/{name}").text == text


@pytest.mark.sqlite_only
def test_text_that_is_not_utf8_is_shown_with_replacement_characters(project, queue, visitor):
    add_failed(project)
    columns = "run_category", "model", "error_type", "error", "payload", "unique_key"
    changes = (f"{name} = CAST(x'636166e9' AS TEXT)" for name in columns)
    project.sql(f"UPDATE queue SET {', '.join(changes)}")

    for address in "/", "/?category=c*", "/tasks", "/errors", "/tasks/1":
        assert "caf\ufffd" in visitor.open(address).text()
    assert visitor.client.get("/tasks/1/payload").json == "caf\ufffd"
    assert visitor.client.get("/metrics").status_code == 200
    assert visitor.open("/").click("caf", within="tbody").text("article .row > a").startswith("#1")
    assert visitor.open("/errors").click("Retry these").confirm().text("#notice").endswith("task.")
