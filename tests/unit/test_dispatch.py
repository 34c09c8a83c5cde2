"""The dispatch cycle's decisions, which need no database."""

import random
from types import SimpleNamespace

import pytest

from queued.domain.batch import ORDINARY, SHARED, LaneClaim, LaneResult, MetaUpdate, ProgressUpdate
from queued.domain.execution import Outcome, OutcomeKind, TaskRow
from queued.domain.rules import Rules
from queued.processor.dispatch.batching import BatchBuilder
from queued.processor.dispatch.contention import LockContention
from queued.processor.dispatch.rebalancer import Rebalancer, surplus
from queued.processor.dispatch.sizer import BatchSizer
from queued.processor.results import ResultBuffer
from queued.store.categories import lanes
from queued.store.processors.leases import ProcessorRow

RULES = Rules(services={"quick": {}, "hooked": {"has_cleanup": True}, "slow": {}})
SHARING = Rules(services={"quick": {}, "shared": {"shared": True}})


def row(task_id, category="a", model="quick", **columns):
    values = dict.fromkeys(TaskRow._fields) | {"size": 0, "number_of_trials": 0}
    given = {"id": task_id, "run_category": category, "model": model, "status": "Pending"}
    return TaskRow(**values | given | columns)


def result(rows, seconds=0.0):
    claim = LaneClaim((rows[0].run_category, 0), rows, 1, 0.0, [])
    return LaneResult(claim, rows, [Outcome(OutcomeKind.RETURNED, seconds)] * len(rows), [])


def trained_sizer():
    sizer = BatchSizer()
    for _ in range(10):
        quick = result([row(1), row(2, model="hooked")])
        sizer.learn_durations([quick, result([row(3, model="slow")], 1.0)], RULES)
    return sizer


def limiter(rules, admits=True):
    return SimpleNamespace(
        take=lambda *_: admits,
        names=lambda limits, category: limits,
        have_permits=lambda names: any(rules.limits[name].get("running") for name in names),
    )


def pack(
    rows,
    capacity=1,
    batch_size=100,
    admits=True,
    rules=RULES,
    slots=0,
):
    candidates = {}
    for each in rows:
        candidates.setdefault(each.run_category, []).append(each)
    builder = BatchBuilder(
        rules,
        1000.0,
        trained_sizer(),
        {ORDINARY: capacity, SHARED: slots},
        batch_size,
        10_000,
        limiter(rules, admits),
        lambda row: row,
    )
    return builder.pack({name: [(name, 0)] for name in candidates}, candidates, depth=100)


def ids(packed):
    return [[each.id for _, rows in batch for each in rows] for batch in packed.batches[ORDINARY]]


def test_quick_tasks_share_a_batch_across_lanes_once_every_worker_has_one():
    rows = [row(1, "a"), row(2, "a"), row(3, "b"), row(4, "c")]

    assert ids(pack(rows, capacity=2)) == [[1, 2, 4], [3]]


@pytest.mark.parametrize(
    "second",
    [
        row(2, model="slow"),
        row(2, model="hooked"),
        row(2, max_executions=1),
        row(2, deadline=1000.5),
        row(2, executed=True),
        row(2, parent_id=7),
    ],
)
def test_a_claim_ends_before_a_task_that_must_not_join_it(second):
    assert ids(pack([row(1), second, row(3)])) == [[1]]


def test_a_last_trial_waits_for_a_batch_of_its_own():
    packed = pack([row(1, "a"), row(2, "b", max_executions=1), row(3, "c")])

    assert ids(packed) == [[1, 3]]
    assert packed.unserved == {"b": ORDINARY}


def test_each_shared_task_takes_one_slot_and_ends_an_ordinary_claim():
    rows = [
        row(n, name, "quick" if n in (4, 6) else "shared") for n, name in enumerate("aabccc", 1)
    ]

    packed = pack(rows, slots=1, rules=SHARING)

    assert packed.batches[SHARED] == [[(("a", 0), rows[:1])]]
    assert packed.unserved == {"b": SHARED}
    assert ids(packed) == [[4]]


def test_a_task_that_has_lost_its_shared_worker_gets_an_ordinary_one():
    assert ids(pack([row(1, model="shared", run_alone=True)], slots=1, rules=SHARING)) == [[1]]


@pytest.mark.parametrize(("more", "claimed"), [({}, [1, 2]), ({"running": 5}, [1])])
def test_a_claim_stays_under_one_limit_if_that_counts_running_tasks(more, claimed):
    rules = Rules(services={"call": {"limit": "api"}}, limits={"api": {"rate": "9/s", **more}})
    sizer = trained_sizer()
    sizer.seconds = lambda model: 1e-5
    builder = BatchBuilder(
        rules, 0, sizer, {ORDINARY: 1}, 100, 100, limiter(rules), lambda row: row
    )

    packed = builder.pack({"a": [("a", 0)]}, {"a": [row(1, "a"), row(2, "a", model="call")]}, 100)

    assert ids(packed) == [claimed]


def test_a_category_that_its_limit_refuses_gets_nothing_and_does_not_wait_for_a_worker():
    rules = Rules(categories={"a": {"limit": "api"}})

    packed = pack([row(1, "a"), row(2, "b")], admits=False, rules=rules)

    assert ids(packed) == [[2]]
    assert packed.unserved == {}


@pytest.mark.parametrize("seed", range(20))
def test_batches_keep_each_category_in_order_and_within_the_limits(seed):
    chance = random.Random(seed)
    rows = [
        row(n, chance.choice("abcdef"), chance.choices(list(RULES.services), [20, 1, 1])[0])
        for n in range(60)
    ]
    capacity, batch_size = chance.randint(1, 4), chance.randint(1, 30)

    packed = pack(rows, capacity, batch_size)

    assert 0 < len(packed.batches[ORDINARY]) <= capacity
    assert max(map(len, ids(packed))) <= batch_size
    for (name, _), taken in (claim for batch in packed.batches[ORDINARY] for claim in batch):
        assert taken == [each for each in rows if each.run_category == name][: len(taken)]


def test_a_service_earns_its_batches_gradually_and_loses_them_at_once():
    sizer, expected = BatchSizer(), []
    for seconds in 0, 0, 1:
        sizer.learn_durations([result([row(1)], seconds)], RULES)
        expected.append(sizer.seconds("quick"))

    assert expected == pytest.approx([0.0025, 0.000625, 0.01])


def test_locked_rows_are_skipped_for_a_while_after_a_conflict():
    now = [0.0]
    contention = LockContention(has_row_locks=True, clock=lambda: now[0])
    assert not contention.skip_locked

    contention.note_conflict()
    assert contention.skip_locked

    now[0] = 6.0
    assert not contention.skip_locked


def test_lanes_are_given_only_to_a_peer_that_serves_them_until_both_are_as_busy():
    held = {(name, 0) for name in ("mail", "order:1", "order:2", "order:3")}
    peer = ProcessorRow(**dict.fromkeys(ProcessorRow._fields))._replace(slots=0)
    peer = peer._replace(id=2, workers=4, categories=["order:*"])

    given = surplus(held, 4, [peer], {})

    assert len(given) == 2
    assert ("mail", 0) not in given
    assert surplus(held, 4, [peer], {2: 3}) == set()


def test_a_peer_is_offered_half_of_many_shared_categories():
    held = {(f"hook:{n}", 0) for n in range(200)}
    peer = ProcessorRow(**dict.fromkeys(ProcessorRow._fields))._replace(id=2, workers=4, slots=200)

    assert len(surplus(held, 204, [peer], {})) == 100


def test_an_offer_that_is_made_over_several_cycles_is_refused_only_once(monkeypatch):
    monkeypatch.setattr(lanes, "counts", lambda session: {})
    monkeypatch.setattr(lanes, "seats", lambda session, name: {})
    held = sorted((f"c{n}", 0) for n in range(20))
    peer = ProcessorRow(**dict.fromkeys(ProcessorRow._fields))
    peer = peer._replace(id=2, workers=20, slots=0, expires=100)
    request = SimpleNamespace(peers=[peer], settings=SimpleNamespace(pools={ORDINARY: 20}))
    transaction = SimpleNamespace(session=None, now=0)
    rebalancer = Rebalancer()

    def cycle(now, idle=()):
        owned = SimpleNamespace(held=set(held), reserved=set(), releasable=idle)
        return rebalancer.rebalance(
            SimpleNamespace(request=request, transaction=transaction, began=now, lanes=owned)
        )

    cycle(0)
    lapsed = [name for n in range(55) for name in cycle(n / 100, held[n : n + 1])]
    assert len(lapsed) == 10

    # The next review is two seconds after the last lapse.
    cycle(2.6)
    cycle(2.7, held)
    assert rebalancer.has_offered
    assert len(rebalancer.offered) == 10


def test_the_buffer_keeps_what_arrived_after_it_was_taken():
    buffer = ResultBuffer()
    buffer.add_results([result([row(1)])])
    buffer.add_update(ProgressUpdate(2, 1, 10))
    taken = buffer.take()
    assert not buffer.has_results(beyond=taken)

    later = result([row(3)])
    buffer.add_results([later])
    buffer.add_update(ProgressUpdate(2, 5, 10))
    buffer.add_update(MetaUpdate(2, "rows", "5"))
    assert buffer.has_results(beyond=taken)
    buffer.ack(taken)

    left = buffer.take()
    assert list(left.results.values()) == [later]
    assert list(left.updates.values()) == [ProgressUpdate(2, 5, 10), MetaUpdate(2, "rows", "5")]
