"""What queued does to Django's transaction, and what a task may do to queued's."""

import pytest

SERVICES = """

@service("ending", transactional=True, max_executions=2)
def ending(payload: dict):
    Order.objects.create(item=f"{current_task().id} {current_task().number_of_trials}")
    if payload["through"] == "Django":
        connection.cursor().execute(payload["sql"])
    else:
        current_task().connection.exec_driver_sql(payload["sql"])


@service("afterwards", transactional=True)
def afterwards():
    transaction.on_commit(lambda: connection.cursor().execute("DROP TABLE scratch"))
"""


@pytest.mark.also_on_mysql
def test_a_transactional_service_cannot_end_its_transaction(site, database):
    with (site.project.path / "shop/services.py").open("a") as services:
        services.write(SERVICES)
    site.manage("migrate")
    site.project.sql("CREATE TABLE scratch (n int)")
    statements = ["COMMIT", "ROLLBACK", "SELECT 1; COMMIT"]
    if database in ("mariadb", "mysql8"):
        statements += ["TRUNCATE scratch", "CREATE TABLE other (n int)", "DO 1; TRUNCATE scratch"]
    ids = [
        site.queue.add("ending", {"sql": sql, "through": through})
        for sql in statements
        for through in ("Django", "SQLAlchemy")
    ]
    site.queue.add("afterwards")

    site.manage("queue", "processor", "--stop-when-empty", "--workers=1")

    assert site.project.sql("SELECT item FROM shop_order") == []
    for task in map(site.queue.get, ids):
        assert (task.status, task.error_type) == ("Error", "QueuedError")
        assert "commit" in task.error
    site.project.sql("CREATE TABLE scratch (n int)")  # The callback has dropped it.
