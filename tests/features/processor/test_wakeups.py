"""Wake-ups shorten the wait, and polling is enough without them."""

import pytest


@pytest.mark.every_database
def test_an_add_wakes_an_idle_processor_long_before_its_next_poll(project, queue):
    project.configure(processor={"poll_interval": "1h", "lease": "10h"})
    processor = project.start()

    for _ in range(3):
        processor.wait_for_log("task complete", id=queue.add("echo"))
    with project.engine.begin() as connection:
        task_id = queue.add("echo", connection=connection)

    assert project.wait_for(task_id, "Complete").number_of_trials == 1


@pytest.mark.servers_only
def test_polling_is_enough_with_notify_off(project):
    project.configure(notify=False)
    processor = project.start()

    for _ in range(2):
        processor.wait_for_log("task complete", id=project.queue.add("echo"))

    if project.engine.name == "mysql":
        project.queue.pause("any")
        assert not project.sql("SELECT * FROM queue_wakeups")
        return
    assert not project.sql(
        "SELECT query FROM pg_stat_activity "
        "WHERE datname = current_database() AND query ILIKE 'LISTEN%'"
    )
