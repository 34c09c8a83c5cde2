"""The tests of a module share one database, which each finds empty. Tasks run in this process."""

import pytest

from queued import Queue, Snooze, current_task, service


@pytest.fixture
def project(module_project):
    module_project.queue.count()  # creates the tables
    for table in "queue", "queue_keys", "queue_trials", "queue_pauses":
        module_project.sql(f"DELETE FROM {table}")
    return module_project


@pytest.fixture
def queue(project):
    with Queue(project.database_url) as queue:
        yield queue


@pytest.fixture
def ran(no_services_yet):
    """The `n` of each payload that has started, in order."""
    started = []

    @service("index")
    def index(payload):
        started.append(payload["n"])

    @service("flaky", backoff="1h", max_executions=2)
    def flaky(payload):
        started.append(payload["n"])
        if current_task().number_of_trials == 1:
            raise ValueError("try again")

    @service("snoozing")
    def snoozing(payload):
        raise Snooze("1h")

    return started


@pytest.fixture
def add(queue, ran):
    """Add version `n` of one key's payload."""

    def add(n, debounce=0, model="index", **options):
        return queue.add(model, {"n": n}, unique_key="product:7", debounce=debounce, **options)

    return add
