"""What very many allowances cost, and whom they delay."""

import sys

import pytest

from queued import Snooze, service
from queued.services import registry
from queued.testing import drain
from tests.support.waiting import wait_until


def tenants(count, model="echo", **options):
    return [{"model": model, "run_category": f"tenant:{n}", **options} for n in range(count)]


def limit_tenants(project, **limit):
    project.configure(limits={"api": limit}, categories={"tenant:*": {"limit": "api"}})


def test_tenants_that_wait_delay_no_other_in_their_family(project, queue):
    limit_tenants(project, rate="1/h", per="category")
    queue.add_many(tenants(300) * 2)
    project.start()
    wait_until(lambda: queue.count(status="Complete") == 300)

    project.wait_for(queue.add("echo", run_category="tenant:new"), "Complete")

    assert queue.count(status="Pending") == 300
    assert project.sql("SELECT count(*) FROM queue_limits") == [(301,)]


def test_a_task_that_becomes_due_does_not_wait_for_a_round_among_waiters(project, queue):
    limit_tenants(project, rate="1/h", per="category")
    queue.add_many(tenants(150) * 2)
    # At this pace, a round would outlast the test.
    slow = "import queued.processor.dispatch.search as s; s._SKIPS_PER_SECOND = s._FREE_SKIPS = 1"
    slow += "; from queued.cli import main; main()"
    project.spawn("-c", slow, "processor", program=sys.executable)
    wait_until(lambda: queue.count(status="Complete") == 150)

    project.wait_for(queue.add("echo", run_category="tenant:late", delay=1.5), "Complete")


@pytest.mark.any_database
def test_tenants_whose_limit_reopens_take_turns_with_other_families(project, queue):
    limit_tenants(project, running=500)
    project.configure(processor={"workers": 1, "batch_size": 1})
    snoozer = queue.add("refused", {"seconds": "2s"}, run_category="tenant:first")
    project.start()
    opens = wait_until(lambda: queue.get(snoozer).run_at)
    queue.add_many([*tenants(150), {"model": "echo", "run_category": "mail", "run_at": opens}])
    mail = queue.add_many([{"model": "echo", "run_category": "mail", "run_at": opens}] * 4)

    wait_until(lambda: not queue.count(status="Pending"))

    assert project.starts().index(mail[-1]) < 75


@pytest.mark.any_database
def test_stop_when_empty_waits_for_a_rate_and_not_for_a_closure(project, queue):
    limit_tenants(project, rate="1/100ms", per="category")
    queue.add("refused", {"seconds": "1h"}, run_category="tenant:0")
    queue.add_many(tenants(2) * 3)

    project.drain()

    assert (queue.count(status="Complete"), queue.count(status="Pending")) == (3, 4)


@pytest.mark.parametrize("skip_delays", [True, False])
def test_a_drain_treats_a_closure_as_a_delay(project, monkeypatch, skip_delays):
    monkeypatch.setattr(registry, "_declared", {})
    limit_tenants(project, rate="100/s", per="category")
    project.configure(imports=[])
    started = []

    @service("call")
    def call(payload):
        started.append(payload["n"])
        if len(started) == 1:
            raise Snooze("10m", limit=True)

    queue = project.queue
    queue.add_many(
        {"model": "call", "payload": {"n": n}, "run_category": "tenant:7"} for n in (1, 2)
    )
    queue.add("call", {"n": 3}, delay="5m")
    queue.add("call", {"n": 4}, delay="1h")

    drain(queue, skip_delays=skip_delays)

    assert started == ([1, 3, 1, 2, 4] if skip_delays else [1])
