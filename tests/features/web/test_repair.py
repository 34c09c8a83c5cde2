"""Tests the search box, and "Edit and retry"."""

from urllib.parse import quote

import pytest

from queued.store.queries import scanning
from queued.web import tasks
from tests.support.dashboard import MARKUP, add_failed


def test_the_box_takes_an_id_a_category_or_a_value(visitor, queue):
    first = queue.add("m", {"order": 18423, "note": MARKUP}, run_category="order:1")
    second = queue.add("m", {"order": "18423"})
    searches = {"order:*": [first], "order=18423": [second, first], f"note={MARKUP}": [first]}
    for typed, found in searches.items():
        assert visitor.open(f"/tasks/find?q={quote(typed)}").ids() == found
        assert not visitor.page.select("main img")
    for query in f"q=%23{first}", f"id={first}":
        assert visitor.open(f"/tasks/find?{query}").address == f"/tasks/{first}"
    assert "KEY=VALUE" in visitor.open("/tasks/find?q==7", 400).text()
    visitor.open("/tasks?payload=note%3Dnone").open(f"/tasks?payload={quote(f'note={MARKUP}')}")
    visitor.click("Cancel all matching").confirm()
    assert [task.id for task in queue.list(status="Cancelled")] == [first]


@pytest.mark.any_database
def test_a_long_search_goes_on_only_while_the_browser_asks(visitor, queue, monkeypatch):
    monkeypatch.setattr(tasks, "SEARCH_SECONDS", 0)
    monkeypatch.setattr(scanning, "_IDS_PER_STEP", 4)
    ids = queue.add_many({"model": "m", "payload": {"n": n}} for n in range(10))
    address = "/tasks?payload=n%3D0"
    for _ in range(2):
        assert "No task matches" not in visitor.open(address).text()
        address = visitor.client.get(address).headers["Refresh"].partition("url=")[2]
    assert visitor.open(address).ids() == ids[:1]
    assert not visitor.texts("#searching")


def test_a_failed_task_is_edited_and_retried_or_left_as_it_is(project, visitor, queue):
    old = {"order_id": 7, "note": f"</textarea>{MARKUP}\u202e\x7f\0\u00a0"}
    task_id = add_failed(project, payload=old)
    form = visitor.open(f"/tasks/{task_id}").click("Edit and retry").page.select_one("main form")
    text = form.textarea.get_text()
    fields = {field["name"]: field["value"] for field in form.select("input")}
    stale = {"payload": "{}", "checksum": "other"}
    for bad in *({"payload": t} for t in ("{", "null", "[]", '{"a":1,"a":2}')), stale:
        assert visitor.client.post(form["action"], data=fields | bad).status_code == 400
    assert (queue.get(task_id).status, queue.get(task_id).payload) == ("Error", old)
    visitor.confirm(payload=text.replace("order_id", "order").replace("\n", "\r\n"))
    task = queue.get(task_id)
    assert (task.status, task.payload) == ("Pending", {"order": 7, "note": old["note"]})
    assert "order_id" in visitor.text("#old-payloads")
    assert not visitor.page.select("main img")
    assert visitor.client.post(form["action"], data=fields | {"payload": "{}"}).status_code == 400


def test_a_payload_that_is_not_json_is_replaced(project, visitor, queue):
    task_id = add_failed(project)
    project.sql("UPDATE queue SET payload = '{oops'")
    visitor.open(f"/tasks/{task_id}").click("Edit and retry").confirm(payload='{"n": 1}')
    assert queue.get(task_id).payload == {"n": 1}
    assert "{oops" in visitor.text("#old-payloads")
