"""What very many allowances cost, and whom they delay."""

import signal
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest

from queued import Snooze, service
from queued.testing import drain
from tests.support.dashboard import Visitor, open_app
from tests.support.waiting import wait_until

# No review comes to the help of what these tests do.
UNREVIEWING_PROCESSOR = """
    from queued.cli import main
    from queued.store.categories import blocks

    blocks.review = lambda *_: (set(), "")
    main()
"""


def tenants(count, model="echo", **options):
    return [{"model": model, "run_category": f"tenant:{n}", **options} for n in range(count)]


def limit_tenants(project, **limit):
    project.configure(limits={"api": limit}, categories={"tenant:*": {"limit": "api"}})


def start_without_review(project, *args):
    script = project.write("unreviewing.py", UNREVIEWING_PROCESSOR)
    return project.spawn(script, "processor", *args, program=sys.executable)


def wait_until_parked(project, count=150):
    """Return once the search for work no longer meets so many tenants."""
    query = "SELECT count(DISTINCT run_category) FROM queue WHERE parked"
    wait_until(lambda: project.sql(query)[0][0] >= count)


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
    start_without_review(project)
    wait_until_parked(project)

    project.wait_for(queue.add("echo", run_category="tenant:late", delay=1.5), "Complete")


@pytest.mark.also_on_mysql
def test_a_task_that_comes_first_in_any_other_way_does_not_wait_for_a_round_either(project):
    project.configure(
        limits={"api": {"rate": "1/h", "per": "category"}},
        services={"echo": {"limit": "api"}},
    )
    queue = project.queue
    project.open_gate()

    def free(category, **options):
        return queue.add("block", run_category=f"tenant:{category}", **options)

    replayed = free("replayed")
    signalled = queue.add("awaits", {"signal": "go"}, run_category="tenant:signalled")
    queue.pause("tenant:paused")
    resumed = free("paused")
    start_without_review(project)
    project.wait_for(replayed, "Complete")
    wait_until(lambda: queue.get(signalled).run_at)
    waiting = queue.add_many(tenants(150) * 2)[150:]
    behind_cancelled, behind_rolled_back = free(7), free(8)
    wait_until_parked(project)

    queue.signal("go")
    project.wait_for(signalled, "Complete")
    queue.retry([replayed], from_start=True)
    project.wait_for(replayed, "Complete", number_of_trials=2)
    queue.resume("tenant:paused")
    project.wait_for(resumed, "Complete")
    with project.engine.connect() as connection:
        queue.cancel([waiting[8]], connection=connection)
        connection.rollback()
    queue.cancel([waiting[7]])
    project.wait_for(behind_cancelled, "Complete")
    project.wait_for(free(9, priority=1, delay=0.5), "Complete")
    soon = datetime.now(UTC) + timedelta(seconds=1)
    overdue = queue.add("echo", run_category="tenant:10", priority=2, deadline=soon)
    behind_overdue = free(10, priority=1)
    project.wait_for(behind_overdue, "Complete")

    assert queue.get(overdue).status == "Error"
    assert queue.get(behind_rolled_back).status == "Pending"
    assert queue.count(model="echo", status="Complete") == 150


@pytest.mark.postgresql_only
def test_a_processor_hears_of_a_task_that_a_peer_has_woken(project):
    limit_tenants(project, rate="2/h", per="category")
    project.configure(processor={"poll_interval": "1h"})
    queue = project.queue
    signalled = queue.add("awaits", {"signal": "go"}, run_category="tenant:signalled")
    serving = start_without_review(project, "--name", "tenants").popen
    wait_until(lambda: queue.get(signalled).run_at)
    queue.add_many(tenants(150) * 3)
    wait_until_parked(project)
    project.start("--name", "mail", "--category", "mail")
    project.wait_for(queue.add("echo", run_category="mail"), "Complete")

    serving.send_signal(signal.SIGSTOP)
    queue.signal("go")
    project.wait_for(signalled, "Pending", run_at=None)
    serving.send_signal(signal.SIGCONT)

    project.wait_for(signalled, "Complete")


@pytest.mark.parametrize("per", [{}, {"per": "category"}], ids=["one line", "each"])
@pytest.mark.every_database
def test_what_sql_changes_among_waiters_is_found(project, per):
    project.configure(limits={"api": {"rate": "1/h", **per}}, services={"echo": {"limit": "api"}})
    queue = project.queue
    project.open_gate()
    waiting = queue.add_many(tenants(150) * 2)
    behind_deleted, behind_ended, moved, behind = (
        queue.add("block", run_category=f"tenant:{n}") for n in (7, 8, 9, 10)
    )
    project.start()
    wait_until_parked(project)

    project.sql(f"DELETE FROM queue WHERE id IN ({waiting[7]}, {waiting[157]})")
    project.sql(f"UPDATE queue SET status = 'Cancelled' WHERE id IN ({waiting[8]}, {waiting[158]})")
    project.sql(f"UPDATE queue SET run_category = 'elsewhere' WHERE id = {moved}")

    for task_id in behind_deleted, behind_ended, moved:
        project.wait_for(task_id, "Complete")
    assert queue.get(behind).status == "Pending"


@pytest.mark.every_database
def test_a_claim_that_is_handed_back_uses_no_start(project):
    limit_tenants(project, rate="1/h", per="category")
    project.add_services(
        "import time, queued\nqueued.service('nap')(lambda payload: time.sleep(payload['s']))",
        "naps",
    )
    queue = project.queue
    queue.add_many(
        task | {"payload": {"s": 0.1 * (n % 50 == 49)}}
        for n, task in enumerate(tenants(300, "nap"))
    )
    project.start()

    wait_until(lambda: queue.count(status="Complete") == 300)


@pytest.mark.every_database
def test_failures_that_cut_claims_short_leave_the_whole_rate_to_use(project):
    project.configure(limits={"api": {"rate": "60/h"}}, defaults={"limit": "api"})
    queue = project.queue
    ids = queue.add_many({"model": "fail", "payload": {"times": int(n >= 21)}} for n in range(100))
    project.start()

    wait_until(lambda: getattr(queue.details(ids[60]).waiting_for, "reason", "") == "rate_limit")

    assert [task.number_of_trials for task in map(queue.get, ids)] == [1] * 60 + [0] * 40


@pytest.mark.every_database
def test_a_line_is_served_in_order_of_rank_and_then_of_waiting(project):
    limit_tenants(project, running=1)
    project.configure(categories={"tenant:vip": {"limit": "api", "rank": 1}})
    queue = project.queue
    project.start()
    ids = [queue.add("block", run_category="tenant:first")]
    project.wait_for_start(ids[0])
    for count, name in enumerate(["m", "z", "a", "vip"], 1):
        ids.append(queue.add("echo", run_category=f"tenant:{name}"))
        wait_until_parked(project, count)

    project.open_gate()

    wait_until(lambda: queue.count(status="Complete") == 5)
    assert project.starts() == [ids[0], ids[4], *ids[1:4]]
    wait_until(lambda: not project.sql("SELECT run_category FROM queue_blocks"))


@pytest.mark.parametrize("why", ["rate", "closure"])
@pytest.mark.every_database
def test_status_and_the_overview_name_the_limit_and_its_opening(project, why):
    limit_tenants(project, rate="1/h" if why == "rate" else "9/s", per="category")
    queue = project.queue
    queue.add("echo" if why == "rate" else "refused", {"seconds": "1h"}, run_category="tenant:7")
    queue.add_many([{"model": "echo", "run_category": "tenant:7"}] * 8)
    project.start()
    wait_until_parked(project, 1)

    status = queue.status()

    (line,) = status.categories
    assert (line.blocked, line.blocked_by.reason) == (1, "rate_limit")
    assert 3500 < (line.blocked_by.until - datetime.now(UTC)).total_seconds() < 3700
    assert [line.blocked_by.message in note for note in status.notes] == [True]
    assert "rate limit, until" in " ".join(project.invoke("status").stdout.split())
    page = Visitor(open_app(queue)).open("/").text()
    assert line.blocked_by.message in page and "Rate limit" in page


@pytest.mark.parametrize("per", [{}, {"per": "category"}], ids=["one line", "each"])
@pytest.mark.every_database
def test_a_limit_recovers_from_a_clock_that_was_a_year_fast(project, per):
    limit_tenants(project, rate="1/h", **per)
    queue = project.queue
    last = queue.add_many(tenants(1) * 2)[-1]
    processor = project.start()
    wait_until_parked(project, 1)
    assert processor.stop() == 0
    # As if the first start had been all but an hour before a moment that is a year ahead.
    ahead = time.time() + 365 * 86400
    starts = f"'[[{ahead - 3599.5}, 1]]'"
    project.sql(f"UPDATE queue_limits SET starts = {starts}, written_at = {ahead}")
    project.sql(f"UPDATE queue_limits SET opens_at = {ahead} WHERE opens_at IS NOT NULL")
    project.sql(f"UPDATE queue_blocks SET blocked_at = {ahead}")

    project.start()

    project.wait_for(last, "Complete")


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
def test_a_drain_treats_a_closure_as_a_delay(project, no_services_yet, skip_delays):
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
