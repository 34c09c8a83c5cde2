"""The decisions about what may start: gates, allowances and their lines."""

import random

import pytest

from queued.domain import waiting
from queued.domain.limit import IDLE, PROMISE_SECONDS, Allowance, Limit, Usage
from queued.domain.rate import Rate
from queued.domain.waiting import Block, Holder, UnknownService
from queued.processor.dispatch.gates import cut
from queued.reports.types import WaitingFor
from tests.support.rows import task_row

YEAR = 365 * 86400


def opened(usage=IDLE, line=(), **limit):
    allowance = Allowance("api", Limit("api", rate_text="2/m", **limit), has_line=True)
    allowance.open(usage, running=0, now=100.0)
    allowance.promise(line[: allowance.room])
    return allowance


def test_a_front_is_cut_at_the_first_task_that_is_refused():
    front = [task_row(n) for n in (1, 2, 3)]

    assert cut(front, lambda row: None) == (3, None)
    assert cut(front, lambda row: waiting.lock_block(row.id) if row.id > 1 else None) == (
        1,
        waiting.lock_block(2),
    )


@pytest.mark.parametrize(("on_error", "until"), [("wait", 50.0), ("hold", None)])
def test_only_under_wait_does_a_hold_end_with_the_next_trial(on_error, until):
    block = waiting.hold_block(Holder(task_row(7), 50.0, can_start=False), on_error)

    assert (block.reason, block.task_id, block.until) == ("held", 7, until)


@pytest.mark.parametrize(
    ("due", "trials", "now", "until"),
    [(0, 0, 15, 70), (30, 0, 75, 90), (30, 1, 65, 70), (0, 0, 70, None)],
)
def test_an_unknown_service_waits_from_when_it_was_met_or_became_due(due, trials, now, until):
    row = task_row(1, due=due, number_of_trials=trials)

    block = waiting.unknown_service_block(row, UnknownService(since=10, seconds=60), now)

    assert (block and block.until) == until


def test_a_block_names_its_task_to_the_others_and_its_end_to_all():
    block = Block("closed_limit", "it opens at", 7, 60.0)

    own, behind = WaitingFor.from_block(block, 7), WaitingFor.from_block(block, 8)

    assert (own.reason, own.task_id, behind.task_id) == ("rate_limit", None, 7)
    assert own.message.startswith("it opens at 1970-01-01 00:01")


def take(allowance, category, is_trial, needs_permit):
    if is_admitted := allowance.admits(category, is_trial, needs_permit):
        allowance.take([category], is_trial, needs_permit)
    return is_admitted


def test_room_goes_to_the_front_of_the_line_before_any_newcomer():
    allowance = opened(rate=Rate(2, 60), line=["b", "a", "c"])

    taken = [take(allowance, name, True, False) for name in ("new", "c", "a", "a", "b")]

    assert taken == [False, False, True, False, True]


def test_room_beyond_the_line_is_for_anyone():
    allowance = Allowance("api", Limit("api", running=3), has_line=True)
    allowance.open(IDLE, running=1, now=0)
    allowance.promise(["a"])

    assert [take(allowance, name, True, True) for name in ("x", "y", "a")] == [True, False, True]


def test_a_hook_needs_a_permit_and_no_start():
    allowance = Allowance("api", Limit("api", Rate(1, 60), running=1), has_line=True)
    allowance.open(Usage([(90.0, 1)]), running=0, now=100)

    assert [take(allowance, name, False, True) for name in "ab"] == [True, False]


@pytest.mark.parametrize(
    ("usage", "running", "reason", "until", "opens_at"),
    [
        (Usage([(90.0, 2)]), 0, "rate_limit", 150, 150),
        (Usage([(90.0, 2)], closed_until=700), 0, "closed_limit", 700, 700),
        (Usage([(90.0, 2)], closed_until=110), 0, "closed_limit", 150, 150),
        (IDLE, 5, "running_limit", None, 102),
    ],
)
def test_an_allowance_says_why_it_refuses_and_when_to_look_again(
    usage, running, reason, until, opens_at
):
    allowance = Allowance("api", Limit("api", Rate(2, 60), running=5), has_line=True)
    allowance.open(usage, running, now=100)

    block = allowance.block(7)

    assert not allowance.admits("a", True, True)
    assert (block.reason, block.until, block.allowance) == (reason, until, "api")
    assert allowance.opens_at() == opens_at


def test_a_promise_that_is_not_used_runs_out():
    assert opened(rate=Rate(2, 60), line=["a"]).opens_at() == 100 + PROMISE_SECONDS


@pytest.mark.parametrize("seed", range(20))
def test_an_allowance_admits_all_of_its_room_and_no_more(seed):
    chance = random.Random(seed)
    room, names = chance.randint(0, 12), [f"c{n}" for n in range(15)]
    line = chance.sample(names, chance.randint(0, 15))
    allowance = opened(Usage([(90.0, 12 - room)]), rate=Rate(12, 60), line=line)
    chance.shuffle(names)

    started = {name for name in names if take(allowance, name, True, False)}

    assert len(started) == room
    assert started >= set(line[:room])


def test_a_refund_takes_no_start_from_before_the_claim():
    starts = [(10.0, 3), (20.0, 2), (30.0, 4)]

    assert Rate(9, 60).refund(starts, claimed_at=19.9, count=3) == [(10.0, 3), (30.0, 3)]


def test_what_a_fast_clock_has_written_moves_back_with_it():
    usage = Usage([(YEAR + 100.0, 2)], closed_until=YEAR + 130, written_at=YEAR + 100)

    assert usage.corrected(now=105)[:2] == ([(105.0, 2)], 135)
    assert usage.corrected(now=YEAR + 99) is usage


def test_a_name_without_a_colon_is_a_family_of_its_own():
    names = ["order:7", "order:8:a", "order", "orders:7"]

    def count(per):
        return len(set(map(Limit("api", running=1, per=per).allowance, names)))

    assert [count(None), count("family"), count("category")] == [1, 3, 4]


def test_an_allowance_is_idle_once_its_starts_and_its_closure_have_run_out():
    limit = Limit("api", Rate(5, 60), per="category")

    assert limit.idle_at(Usage([(100, 1), (110, 1)], closed_until=120)) == 170
    assert limit.idle_at(Usage([(100, 1)], closed_until=700)) == 700
