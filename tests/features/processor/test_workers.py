"""How worker processes are shared, kept and replaced."""

import psutil
import pytest

from tests.support.processes import is_alive
from tests.support.waiting import wait_until

SERVICES = """
    import sys, time

    from probes import note
    from queued import service

    kept = []

    @service("leak")
    def leak(payload):
        note("start")
        kept.append(b"x" * 150 * 2**20)
        time.sleep(0.05)

    @service("slow")
    def slow(payload):
        note("start")
        time.sleep(0.02)

    @service("modules")
    def modules(payload):
        return list(sys.modules)
"""


@pytest.fixture(autouse=True)
def services(project):
    project.add_services(SERVICES)


def test_categories_take_turns_on_one_worker(project, queue):
    ids = queue.add_many({"model": "slow", "run_category": name} for name in "a" * 12 + "bbcc")

    project.drain("--workers", 1)

    starts = project.starts()
    assert sorted(starts) == ids
    assert starts[-1] == ids[11], "the long category kept the others waiting"
    assert len({entry["pid"] for entry in project.journal()}) == 1


@pytest.mark.any_database
def test_a_worker_past_max_worker_memory_is_replaced_between_tasks(project, queue):
    project.configure(processor={"workers": 1, "max_worker_memory": "100MB"})
    ids = [queue.add(model) for model in ("slow", "leak", "slow")]
    project.start()

    assert [project.wait_for(task_id, "Complete").number_of_trials for task_id in ids] == [1, 1, 1]
    before, leaking, after = (entry["pid"] for entry in project.journal("start"))
    assert before == leaking != after
    wait_until(lambda: not is_alive(leaking), "the large worker to end")


@pytest.mark.any_database
def test_an_idle_worker_is_small_and_has_no_database_code(project, queue):
    project.start("--workers", 1)
    loaded = project.wait_for(queue.add("modules"), "Complete").result
    worker = project.wait_for_start(queue.add("echo"))["pid"]

    assert not {"sqlalchemy", "psycopg", "alembic", "click", "pydantic"} & set(loaded)
    assert psutil.Process(worker).memory_info().rss < 30 * 2**20
