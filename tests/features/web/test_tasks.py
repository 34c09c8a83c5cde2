import pytest

from tests.support.dashboard import MARKUP, add_failed


def test_the_filters_of_list_are_in_the_address(project, queue, visitor):
    queue.add("a", run_category="order:1")
    add_failed(project, "a", "KeyError", "No such SKU", run_category="order:2")
    add_failed(project, "b", "Timeout")
    queue.cancel(queue.add("b"))

    for query, ids in {
        "": [4, 3, 2, 1],
        "status=error": [3, 2],
        "status=Pending&status=Cancelled": [4, 1],
        "status=pending,+cancelled": [4, 1],
        "category=order:*&model=&since=": [2, 1],
        "model=b&status=Error": [3],
        "error_type=KeyError": [2],
        "error=such+sku": [2],
        "since=1h&limit=1": [4],
        "parent=%231": [],
    }.items():
        assert visitor.open(f"/tasks?{query}").ids() == ids, query
    assert "No task matches" in visitor.text()


def test_paging_keeps_the_filters_and_is_not_shifted_by_new_tasks(queue, visitor):
    queue.add_many({"model": model} for model in "ababababa")

    assert visitor.open("/tasks?model=a&limit=2").ids() == [9, 7]
    queue.add("a")
    assert visitor.click("Older").ids() == [5, 3]
    assert visitor.click("Older").ids() == [1]
    assert not visitor.page.select("[rel=next]")
    assert visitor.click("Newer").ids() == [5, 3]
    assert visitor.click("Newer").click("Newer").ids() == [10]
    assert not visitor.page.select("[rel=prev]")


def test_bad_input_is_explained(visitor):
    for address, message in {
        "/tasks?status=done": "is not a status",
        "/tasks?parent=one": "is not a task id",
        "/tasks?before=9999999999999999999": "is not a task id",
        "/tasks?limit=1000": "from 1 to 200",
        "/tasks?error-type=x": 'did you mean "error_type"',
        "/tasks?model=%00": "holds a NUL",
        "/tasks/99999999999999999999": "is not a task id",
        "/tasks/find?id=abc": "is not a task id",
        "/?period=week": "hour or day",
        "/pause": "must be text that is not empty",
        "/tasks?since=lately": 'an age such as "30d"',
    }.items():
        assert message in visitor.open(address, 400).text(), address
    assert visitor.page.select_one("[name=since]")["value"] == "lately"
    assert "There is no task 7" in visitor.open("/tasks/find?id=+%237+", 404).text()


def test_a_huge_payload_is_cut_with_a_link_to_the_whole(queue, visitor):
    payload = {"lines": ["é" * 1000] * 1000}
    queue.add("echo", payload)

    visitor.open("/tasks/1")

    assert len(str(visitor.page)) < 30_000
    assert "Cut at 20,000 characters" in visitor.text("#payload")
    assert visitor.client.get(visitor.page.select_one("#payload a")["href"]).json == payload


def test_task_text_stays_text_and_survives_links(project, queue, visitor):
    add_failed(project, MARKUP, MARKUP, MARKUP, run_category=MARKUP, payload={"a": MARKUP})

    for address in "/", "/tasks", "/tasks/1", "/errors":
        assert MARKUP in visitor.open(address).text()
        assert not visitor.page.select("main img")
    visitor.click("Retry these").confirm()
    visitor.open("/").click("Pause <img").confirm()

    assert visitor.text("#notice") == f"Paused {MARKUP}."
    assert (queue.get(1).status, queue.paused()) == ("Pending", [MARKUP])
    assert MARKUP in visitor.open("/tasks/1").text("#waiting")


@pytest.mark.every_database
def test_rows_that_other_programs_wrote_are_shown(project, queue, visitor):
    queue.count()
    for payload in "{broken", '{"a": "\\ud800\\u202e"}', None:
        project.sql("INSERT INTO queue (model, payload) VALUES ('a', :payload)", payload=payload)
    project.sql("UPDATE queue SET status = 'Error' WHERE id = 3")

    assert "{broken" in visitor.open("/tasks/1").text("#payload")
    assert "\\ud800\\u202e" in visitor.open("/tasks/2").text("#payload")
    assert visitor.client.get("/tasks/2/payload").json == {"a": "\ud800\u202e"}
    for address in "/tasks", "/tasks/3", "/errors":
        assert "None" not in visitor.open(address).text()
    assert "Retry these" not in visitor.text()


@pytest.mark.any_database
def test_the_ends_of_the_calendar_are_shown(project, queue, visitor):
    queue.add("echo", run_at="9998-12-31T00:00Z", deadline="9998-12-31T01:00Z")

    assert "9998-12-31 00:00:00 UTC" in visitor.open("/tasks/1").text("#waiting")
