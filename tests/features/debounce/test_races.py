"""The last payload runs, whatever another transaction does at the same time."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from queued import Processor
from queued.errors import Conflict
from queued.store.tasks import claiming
from queued.testing import drain


def drain_despite_conflicts(queue):
    for _ in range(3):
        with contextlib.suppress(Conflict):
            return drain(queue)
    raise AssertionError("every cycle met a conflict")


@pytest.fixture
def around_first_claim(monkeypatch):
    """Call a function inside the cycle that has read a task, before or after it claims that."""

    def install(before=lambda: None, after=lambda: None):
        claim = claiming.claim

        def interrupted(transaction, claimant, chosen, *options):
            if not any(chosen.values()):
                return claim(transaction, claimant, chosen, *options)
            monkeypatch.setattr(claiming, "claim", claim)
            before()
            batches = claim(transaction, claimant, chosen, *options)
            transaction.session.now()  # The claim has certainly reached the server.
            after()
            return batches

        monkeypatch.setattr(claiming, "claim", interrupted)

    return install


@pytest.mark.servers_only
@pytest.mark.also_on_mysql
@pytest.mark.parametrize("peer_promotes", [False, True])
@pytest.mark.parametrize("was_debounced", [False, True])
def test_an_add_between_the_read_and_the_claim(
    queue, add, ran, around_first_claim, peer_promotes, was_debounced
):
    holder = add(1) if was_debounced else queue.add("index", {"n": 1}, unique_key="product:7")
    with Processor(queue, "peer", ["elsewhere"]) as peer:
        assert peer.get_task() is None  # It has made the holder ready.

        def replace():
            assert add(2) == holder
            if peer_promotes:
                assert peer.get_task() is None
                assert queue.get(holder).run_at is None

        around_first_claim(before=replace)
        drain_despite_conflicts(queue)

    assert ran == [2]
    assert (queue.get(holder).status, queue.get(holder).number_of_trials) == ("Complete", 1)


@pytest.mark.servers_only
@pytest.mark.also_on_mysql
def test_an_add_between_the_claim_and_its_commit(queue, add, ran, around_first_claim):
    ids = [add(1)]

    around_first_claim(after=lambda: ids.append(add(2)))
    drain(queue)

    assert ran == [1, 2]
    assert [queue.get(task_id).payload["n"] for task_id in ids] == [1, 2]


@pytest.mark.servers_only
@pytest.mark.also_on_mysql
@pytest.mark.parametrize(("end", "expected"), [("commit", [0, 2]), ("rollback", [0, 1])])
def test_a_holder_does_not_start_under_an_open_add(project, queue, add, ran, end, expected):
    add(1)
    queue.add("index", {"n": 0}, run_category="other")
    with project.engine.connect() as mine, Processor(queue) as processor:
        add(2, connection=mine)
        processor.execute(processor.get_task())
        assert processor.get_task() is None
        assert ran == [0]
        getattr(mine, end)()
    drain(queue)

    assert ran == expected


@pytest.mark.servers_only
@pytest.mark.also_on_mysql
def test_an_open_add_does_not_keep_a_running_holder_from_ending(project, queue, add, ran):
    add(1)
    with project.engine.connect() as mine, Processor(queue) as processor:
        running = processor.get_task()
        add(2, connection=mine)
        assert processor.execute(running).status == "Complete"
        mine.commit()
    drain(queue)

    assert ran == [1, 2]


@pytest.mark.servers_only
@pytest.mark.also_on_mysql
@pytest.mark.parametrize(
    ("since_snapshot", "expected"),
    [("started", [1, 3]), ("taken over", [1, 3]), ("replaced", [3])],
)
def test_an_add_under_an_old_snapshot(project, queue, add, ran, since_snapshot, expected):
    add(1)
    with project.engine.connect().execution_options(isolation_level="REPEATABLE READ") as mine:
        mine.exec_driver_sql("SELECT count(*) FROM queue")
        if since_snapshot != "replaced":
            drain(queue)
        if since_snapshot != "started":
            add(2)
        add(3, connection=mine)
        mine.commit()
    drain(queue)

    assert ran == expected


@pytest.mark.also_on_mysql
@pytest.mark.parametrize("holder_has_started", [False, True])
def test_rival_adds_leave_one_task(project, queue, add, holder_has_started):
    def add_in_turn(n):
        if n % 2:
            return add(n, "1h")
        with project.engine.begin() as mine:
            return add(n, "1h", connection=mine)

    with Processor(queue) as processor, ThreadPoolExecutor(8) as threads:
        if holder_has_started:
            add(-1)
            assert processor.get_task()
        ids = set(threads.map(add_in_turn, range(40)))

        with Processor(queue, "peer") as peer:
            assert peer.get_task() is None

        assert [task.id for task in queue.list(status="Pending")] == [max(ids)]


def test_producers_race_two_daemons(project, queue):
    daemons = [project.start("--name", name) for name in "ab"]

    def produce(key):
        options = {"unique_key": key, "run_category": key, "debounce": 0.01, "debounce_max": 0.03}
        return {n: queue.add("echo", {"n": n}, **options) for n in range(150)}

    with ThreadPoolExecutor() as threads:
        for ids in list(threads.map(produce, "xyz")):
            last_for_task = {task_id: n for n, task_id in ids.items()}
            assert queue.wait(ids[149], 30) == {"n": 149}
            for task in map(queue.get, last_for_task):
                if task.status != "Cancelled":
                    assert task.result == {"n": last_for_task[task.id]}
    for daemon in daemons:
        daemon.close()
