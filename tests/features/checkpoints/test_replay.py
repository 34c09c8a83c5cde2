"""A later run takes the path that the first one took."""

import asyncio
import contextlib
import errno
import threading
import time
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest

from queued import Fail, Snooze, current_task, service, testing

pytestmark = pytest.mark.usefixtures("no_services_yet")


def failing(effects, name, times=1, error=None):
    def call():
        effects.append(name)
        if effects.count(name) <= times:
            raise error or ConnectionError("declined")

    return call


@pytest.mark.also_on_mysql
def test_a_caught_failure_is_recorded_once_the_workflow_goes_on(finish, project):
    effects = []

    def flow():
        task = current_task()
        try:
            task.checkpoint("card", failing(effects, "card"))
        except ConnectionError as error:
            task.checkpoint("invoice", effects.append, "invoice")
            task.sleep("z", "1h")
            return str(error)

    task = finish(flow)
    assert (task.result, effects) == ("declined", ["card", "invoice"])
    assert project.queue.details(task.id).checkpoints[0].error == "ConnectionError: declined"


def test_a_failure_that_ends_the_trial_is_not_recorded_even_past_a_finally_block(finish):
    effects = []

    def flow():
        try:
            current_task().checkpoint("card", failing(effects, "card", 2))
        finally:
            current_task().checkpoint("unlock", effects.append, "unlock")

    assert (finish(flow).status, effects) == ("Complete", ["card", "unlock", "card", "card"])


def test_a_failure_stays_recorded_if_another_error_follows_its_compensation(finish):
    effects = []

    def flow():
        task = current_task()
        try:
            task.checkpoint("card", failing(effects, "card"))
        except ConnectionError:
            task.checkpoint("invoice", effects.append, "invoice")
            failing(effects, "mail")()

    assert (finish(flow).status, effects) == ("Complete", ["card", "invoice", "mail", "mail"])


def test_a_failure_that_is_turned_into_a_snooze_is_not_recorded_by_a_sibling(finish):
    effects = []

    async def card():
        try:
            await current_task().aio.checkpoint("card", failing(effects, "card"))
        except ConnectionError:
            raise Snooze(0) from None

    async def sibling():
        while "card" not in effects:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        await current_task().aio.checkpoint("stock", effects.append, "stock")

    async def flow():
        await asyncio.gather(card(), sibling())

    assert (finish(flow).status, effects) == ("Complete", ["card", "stock", "card"])


@pytest.mark.parametrize("value", [defaultdict(list), deque(maxlen=2)])
def test_a_container_that_would_lose_its_setting_is_refused(finish, value):
    task = finish(lambda: current_task().checkpoint("a", lambda: value))
    assert (task.error_type, "would lose its" in task.error) == ("CheckpointError", True)


def test_the_children_of_calls_are_not_among_a_tasks_children(finish):
    child = service("child")(lambda: 1)

    def flow():
        task = current_task()
        task.call("a", child)
        return [list(task.children()), sum(task.child_counts.values())]

    assert finish(flow).result == [[], 0]


def test_each_failure_under_one_name_is_replayed(finish):
    effects = []

    def flow():
        for attempt in range(5):
            with contextlib.suppress(ConnectionError):
                current_task().checkpoint("card", failing(effects, "card", 2))
                break
            current_task().sleep(f"pause {attempt}", "1m")
        current_task().sleep("end", "1m")
        return attempt

    assert (finish(flow).result, effects) == (2, ["card"] * 3)


@dataclass(frozen=True)
class Declined(Exception):
    amount: Decimal


class Odd(Exception):
    def __init__(self, *, response):
        super().__init__()
        self.response = response

    def __str__(self):
        return f"odd {self.response.__class__.__name__}"


class Model(pydantic.BaseModel):
    price: Decimal
    anything: object = None


def invalid():
    with pytest.raises(pydantic.ValidationError) as caught:
        Model(price="x")
    return caught.value


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("error", "attribute"),
    [
        (Declined(Decimal("1.10")), "amount"),
        (FileNotFoundError(errno.ENOENT, "gone", "a.csv"), "errno"),
        (KeyError("sku"), "args"),
        (TimeoutError("slow"), "args"),
        (Odd(response=threading.Lock()), "args"),
        (invalid(), "title"),
        (ExceptionGroup("both", [ValueError("a"), KeyError("b")]), "message"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_later_runs_get_the_same_class_and_message(finish, error, attribute, is_async):
    seen, step = [], failing([], "step", error=error)

    def flow():
        try:
            current_task().checkpoint("step", step)
        except type(error) as caught:
            seen.append(caught)
        current_task().sleep("z", "1h")

    async def async_flow():
        try:
            await current_task().aio.checkpoint("step", step)
        except type(error) as caught:
            seen.append(caught)
        await current_task().aio.sleep("z", "1h")

    assert finish(async_flow if is_async else flow).error is None
    first, later = seen
    assert first is error
    assert (type(later).__name__, str(later)) == (type(error).__name__, str(error))
    assert getattr(later, attribute) == getattr(error, attribute)


@dataclass
class Approved:
    reason: str


@dataclass
class Rejected:
    reason: str


class Colour(Enum):
    RED = 1


Point = namedtuple("Point", "x y")
VALUES = [
    Decimal("19.90"),
    date(2030, 1, 2),
    datetime(2030, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1),
    datetime(2030, 1, 2, 3, 4, 5, 6, UTC),
    timedelta(days=400, microseconds=1),
    UUID(int=7),
    Path("a/b"),
    b"bytes",
    {1: {"a", "b"}, "price": [Decimal(1), 1.0, True, None]},
    Rejected("risk"),
    [Approved("ok"), Rejected("risk")],
    Model(price=1, anything=date(2030, 1, 1)),
    Colour.RED,
    Point(1, Decimal(2)),
    Counter(a=2),
    OrderedDict(b=1, a=2),
]


def test_values_come_back_with_their_classes(finish):
    runs = []

    def decide() -> Approved | Rejected:
        return Rejected("risk")

    def flow():
        task = current_task()
        got = [task.checkpoint(f"{n}", lambda v=value: v) for n, value in enumerate(VALUES)]
        runs.append([*got, task.checkpoint("decide", decide)])
        task.sleep("z", "1h")

    assert finish(flow).error is None
    expected = [*VALUES, Rejected("risk")]
    assert runs == [expected, expected]
    assert list(map(type, runs[1])) == list(map(type, expected))
    assert (runs[1][2].tzinfo, runs[1][2].fold) == (VALUES[2].tzinfo, 1)


def test_a_recorded_sleep_ignores_its_argument(finish):
    lengths = [timedelta(hours=1), "never"]
    task = finish(lambda: current_task().sleep("due", lengths.pop(0)))
    assert (task.status, lengths) == ("Complete", [])


@pytest.mark.every_database
@pytest.mark.parametrize("cancels", [False, True])
def test_a_race_has_the_same_winner_in_every_run(finish, project, cancels):
    effects = []

    async def flow():
        aio = current_task().aio
        paid = asyncio.ensure_future(aio.wait_for("paid"))
        late = asyncio.ensure_future(aio.sleep("late", "1h"))
        done, _ = await asyncio.wait([paid, late], return_when=asyncio.FIRST_COMPLETED)
        if cancels:
            paid.cancel()
        name = "ship" if paid in done else "refund"
        await aio.checkpoint(name, effects.append, name)
        await aio.checkpoint("pay", project.queue.signal, "paid")
        await aio.sleep("z", "1h")
        await aio.sleep("zz", "1h")
        return paid.cancelled()

    assert (finish(flow).result, effects) == (cancels, ["refund"])


@pytest.mark.every_database
def test_of_two_waits_that_have_ended_meanwhile_the_earlier_wins(project):
    @service("flow")
    async def flow():
        aio = current_task().aio
        racers = {asyncio.ensure_future(aio.wait_for(name)): name for name in "ab"}
        (first,), _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        return racers[first]

    project.queue.add(flow)
    with project._forgetting_imports():
        testing.drain(project.queue)
        project.queue.signal("b")
        time.sleep(0.005)  # SQLite's clock counts milliseconds.
        project.queue.signal("a")
        assert testing.drain(project.queue)[0].result == "b"


def test_a_checkpoint_that_timed_out_does_so_again_without_its_call(finish):
    effects = []

    async def slow():
        effects.append("slow")
        await asyncio.sleep(60 if len(effects) == 1 else 0)

    async def flow():
        aio = current_task().aio
        try:
            async with asyncio.timeout(0.3):
                return await aio.checkpoint("slow", slow)
        except TimeoutError:
            await aio.sleep("z", "1h")
            return "gave up"

    assert (finish(flow).result, effects) == ("gave up", ["slow"])


@pytest.mark.parametrize("on_thread", [False, True])
def test_a_sibling_is_recorded_before_a_failure_ends_the_trial(finish, on_thread):
    effects = []

    async def charge():
        await asyncio.sleep(0.1)
        effects.append("charge")

    async def flow():
        aio = current_task().aio
        slow = (lambda: asyncio.run(charge())) if on_thread else charge
        await asyncio.gather(aio.checkpoint("a", failing(effects, "a")), aio.checkpoint("b", slow))

    assert (finish(flow).status, effects) == ("Complete", ["a", "charge", "a"])


def test_many_siblings_that_fail_in_an_outage_are_all_called_again_by_one_retry(finish):
    effects = []

    async def flow():
        two_at_once = asyncio.Semaphore(2)

        async def one(name):
            async with two_at_once:
                await current_task().aio.checkpoint(name, failing(effects, name))

        await asyncio.gather(*map(one, "abcdef"))

    task = finish(flow)
    assert (task.status, task.number_of_trials) == ("Complete", 2)


@pytest.mark.parametrize("how", ["gather", "return_exceptions", "group", "forgotten"])
def test_a_sibling_gets_as_far_as_it_can_before_the_suspension(finish, project, how):
    async def send():
        await asyncio.sleep(0.05)
        await current_task().aio.checkpoint("send", effects.append, "sent")

    async def flow():
        reply = current_task().aio.wait_for("reply", "1h")
        if how == "group":
            async with asyncio.TaskGroup() as group:
                group.create_task(send())
                group.create_task(reply)
        elif how == "forgotten":
            sending = asyncio.ensure_future(send())
            await reply
            await sending
        else:
            await asyncio.gather(reply, send(), return_exceptions=how != "gather")

    effects = []
    task_id = project.queue.add(service("flow")(flow))
    with project._forgetting_imports():
        testing.drain(project.queue, skip_delays=False)
    assert (effects, project.queue.details(task_id).waiting_for.reason) == (["sent"], "signal")


def test_a_sleep_ends_while_a_sibling_keeps_the_run_going(finish):
    async def flow():
        beat = asyncio.ensure_future(asyncio.sleep(3600))
        nap = asyncio.ensure_future(current_task().aio.sleep("nap", 0.1))
        await asyncio.wait([beat, nap], return_when=asyncio.FIRST_COMPLETED)
        return beat.cancel()

    assert finish(flow).result is True


def test_threads_see_their_checkpoints_end_in_the_first_order(finish):
    orders, fast_has_ended = [], threading.Event()

    def flow():
        task = current_task()
        with ThreadPoolExecutor(2) as pool:
            slow = pool.submit(task.checkpoint, "slow", lambda: fast_has_ended.wait() and "slow")
            time.sleep(0.05)
            fast = pool.submit(task.checkpoint, "fast", str, "fast")
            order = []
            for each in as_completed([slow, fast]):
                order.append(each.result())
                fast_has_ended.set()
        orders.append(order)
        task.sleep("z", "1h")

    finish(flow)
    assert orders == [["fast", "slow"]] * 2


def test_a_deployment_may_remove_a_record_that_others_came_after(finish):
    runs = []

    async def flow():
        aio = current_task().aio
        runs.append(None)
        if len(runs) == 1:
            await aio.checkpoint("removed", int)
        await aio.checkpoint("kept", runs.append, "kept")
        await aio.sleep("z", "1h")
        raise Fail("the end")

    assert (finish(flow).error_type, runs) == ("Fail", [None, "kept", None])
