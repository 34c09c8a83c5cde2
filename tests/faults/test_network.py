"""Connections to a database server that hang, or break at the worst moment."""

from itertools import pairwise

import psutil
import pytest

from tests.faults.hosts import assert_quiet, failed_starts, start, wait_for_end
from tests.support.waiting import wait_until

pytestmark = pytest.mark.servers_only

SERVICES = """
    from probes import note, pass_gate
    from queued import service

    @service("parent")
    class Parent:
        def run(self, task):
            note("start")
            pass_gate()
            task.add_child("echo", {"from": "the parent"})
"""


def test_connections_that_never_answer_again_are_replaced(project, queue, proxy):
    running, behind = queue.add("gated"), queue.add("echo")
    processor = start(project, "steady", lease=8, through=proxy)
    project.wait_for_start(running)

    proxy.silence()
    project.open_gate("trial-1")

    project.wait_for(behind, "Complete")
    assert project.starts() == [running, behind]
    assert_quiet(processor)


def test_timeouts_and_signals_work_while_the_database_hangs(project, queue, proxy):
    project.configure(processor={"shutdown_timeout": "100ms"})
    endless = queue.add("block", run_category="other")
    processor = start(project, "steady", through=proxy)
    other_worker = project.wait_for_start(endless)["pid"]
    worker = project.wait_for_start(limited := queue.add("block", timeout=1))["pid"]

    proxy.stall()
    wait_for_end(worker)
    proxy.heal()
    project.wait_for(limited, "Error", error_type="Timeout")

    proxy.stall()
    assert processor.stop() == 0
    wait_for_end(other_worker)


def test_broken_connections_leave_no_memory_behind(project, queue, proxy):
    project.configure(processor={"workers": 2})
    processor = psutil.Process(start(project, "steady", through=proxy).pid)

    def mib_after(cuts):
        for _ in range(cuts):
            proxy.cut()
            project.wait_for(queue.add("echo"), "Complete")
        return processor.memory_info().rss / 2**20

    sizes = (mib_after(cuts) for cuts in (10, 80, 80, 80))

    # A leak grows in every stretch. A background thread's first statements add only to one.
    assert any(after - before < 1.5 for before, after in pairwise(sizes))


def test_a_claim_whose_reply_is_lost_runs_once_and_counts_once(project, queue, proxy):
    processor = start(project, "steady", through=proxy)

    lost = proxy.lose_commit_reply(after=b"UPDATE queue ")
    task_id = queue.add("echo", max_executions=1)

    assert project.wait_for(task_id, "Complete").number_of_trials == 1
    assert lost.is_set()
    assert project.starts() == [task_id]
    assert failed_starts(project, task_id) == []
    assert_quiet(processor)


@pytest.mark.parametrize("lost", ["reply", "request"])
def test_an_outcome_is_stored_once_whichever_half_of_its_commit_is_lost(
    project, queue, proxy, lost
):
    project.add_services(SERVICES)
    parent, behind = queue.add("parent"), queue.add("echo")
    processor = start(project, "steady", through=proxy)
    project.wait_for_start(parent)

    if lost == "reply":
        happened = proxy.lose_commit_reply(after=b"the parent")
    else:
        happened = proxy.when(b"the parent", proxy.cut)
    project.open_gate()

    project.wait_for(behind, "Complete")
    assert happened.is_set()
    assert project.starts() == [parent, *(child.id for child in queue.list(parent=parent)), behind]
    assert project.sql("SELECT status, number_of_trials FROM queue") == [("Complete", 1)] * 3
    processor.wait_for_log("task complete", id=behind)
    assert len(processor.logs("task complete", id=behind)) == 1


def test_many_failed_attempts_to_connect_make_few_warnings(project, queue, proxy):
    processor = start(project, "steady", through=proxy)

    proxy.refuse()
    task_id = queue.add("echo")
    wait_until(lambda: proxy.refused >= 12, "several attempts to connect")
    proxy.heal()

    project.wait_for(task_id, "Complete")
    assert len(processor.logs("database unavailable")) in (1, 2)
    assert_quiet(processor)
