"""examples/django under gunicorn, which forks its workers after loading the application."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from queued import Queue
from tests.support.manual import blocks, run_console
from tests.support.waiting import wait_until

# The client has a live connection when the server forks, and each worker then uses it.
PRELOADED = """
    from django.core.signals import request_started

    from mysite.wsgi import application
    from mysite.queue_client import queue

    queue.count()

    def audit(environ, **_):
        if environ["REQUEST_METHOD"] == "POST":
            task = queue.get(queue.add("audit", {"query": environ["QUERY_STRING"]}, delay="1h"))
            assert task.payload == {"query": environ["QUERY_STRING"]}

    request_started.connect(audit)
"""


def test_orders_get_labels_and_a_refused_one_leaves_no_task(example, serve):
    project = example("django")
    run_console(project, blocks("django.md", "Run the example", "console")[0])
    project.write("preloaded.py", PRELOADED)
    site = serve("gunicorn", "--preload", "--workers=2", "--bind=fd://{fd}", "preloaded")
    processor = project.start("--workers", 1)

    def order(number):
        return site.post(f"/orders?n={number}", data={"item": "kettle" if number else "anvil"})

    with ThreadPoolExecutor(4) as customers:
        refused, *accepted = customers.map(order, range(12))

    assert [refused.status_code, *{response.status_code for response in accepted}] == [409, 202]
    for placed in [response.json() for response in accepted]:
        wait_until(lambda id=placed["task"]: processor.logs("task complete", id=id), "the label")
        assert site.get(f"/orders/{placed['order']}").json()["label"].endswith(".pdf")
        assert processor.logs("printing a label for kettle", id=placed["task"])
    models = [task["model"] for task in project.report("list")]
    assert sorted(models) == ["audit"] * 12 + ["orders.label"] * 11


@pytest.mark.sqlite_only
def test_the_examples_own_tests_pass_without_touching_the_queue(example):
    project = example("django")

    run_console(project, blocks("django.md", "Test", "console")[0])

    assert not (project.path / "db.sqlite3").exists()


@pytest.mark.postgresql_only
def test_an_async_service_reconnects_after_the_database_has_dropped_it(example):
    project = example("django")
    run_console(project, blocks("django.md", "Run the example", "console")[0])
    with (project.path / "orders" / "services.py").open("a") as services:
        services.write('\n@service("count", max_executions=1)\nasync def count():\n')
        services.write("    return await Order.objects.acount()\n")
    project.start("--workers", 1)

    for _ in range(2):
        with Queue(project.database_url) as queue:
            assert queue.wait(queue.add("count"), 20) == 0
        project.sql(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity"
            " WHERE datname = current_database() AND application_name = ''"
            " AND pid <> pg_backend_pid()"
        )
