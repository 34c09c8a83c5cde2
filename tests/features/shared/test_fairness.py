"""Which category goes next when workers are short. These tests count starts, and never time."""

import itertools

import pytest

from tests.support.waiting import wait_until

# Each task runs until the test ends it, and for long enough to get a batch of its own.
SERVICES = """
    import time

    from probes import note, pass_gate

    from queued import current_task, service


    @service("step")
    def step(payload):
        note("start")
        time.sleep(0.02)
        pass_gate(str(current_task().id))
"""
ROOM = 2
BACKLOG = 12


class Stepper:
    """Keeps two tasks running, and lets one more start with each step."""

    def __init__(self, project, processors):
        self._project, self._processors = project, processors
        self._ended = 0

    def start(self):
        for number in range(self._processors):
            self._project.start("--name", f"p{number}")
        wait_until(lambda: len(self._project.starts()) == ROOM)

    def step(self):
        self._project.open_gate(str(self._project.starts()[self._ended]))
        self._ended += 1
        wait_until(lambda: len(self._project.starts()) == self._ended + ROOM, interval=0.005)

    def starts_until(self, ids, most, each_step=lambda: None):
        """Step until these tasks have all started, and fail if that takes more than `most`."""
        for _ in range(most):
            each_step()
            self.step()
            if set(ids) <= set(self._project.starts()):
                return
        order = [entry["category"] for entry in self._project.journal("start")]
        raise AssertionError(f"not all of {ids} were among {most} starts: {order}")


@pytest.fixture(params=["ordinary-1", "shared-1", "ordinary-2", "shared-2"])
def stepper(request, project):
    """Has room for two tasks: in ordinary or shared workers, of one processor or of two."""
    kind, processors = request.param.split("-")
    each = ROOM // int(processors)
    project.add_services(SERVICES)
    project.configure(
        processor={"workers": each, "tasks_per_worker": each, "poll_interval": "10ms"},
        defaults={"shared": kind == "shared"},
    )
    return Stepper(project, int(processors))


def add(queue, categories):
    return queue.add_many({"model": "step", "run_category": name} for name in categories)


def test_a_stream_of_new_categories_delays_another_family_by_one_turn(queue, stepper):
    orders = (f"order:{number}" for number in itertools.count(100_001))
    add(queue, itertools.islice(orders, 30))
    stepper.start()

    for name in "mail", "zebra":
        stepper.starts_until(add(queue, [name]), 3 * ROOM, lambda: add(queue, [next(orders)]))


def test_thousands_of_busy_categories_delay_another_family_by_one_turn(queue, stepper):
    add(queue, [f"hook:{number}" for number in range(5000)] * 2)
    stepper.start()

    for name in "urgent", "alert", "hook", "invoice:7":
        stepper.starts_until(add(queue, [name]), 3 * ROOM)


@pytest.mark.any_database
@pytest.mark.parametrize("stem", ["order:", "job"])
def test_no_category_starves_while_new_ones_arrive_faster_than_they_run(queue, stepper, stem):
    numbers = itertools.count(1)

    def add_new_names():
        """Add a name that is above all earlier ones, and one that is below them."""
        number = next(numbers)
        add(queue, [f"{stem}{500_000 + number}", f"{stem}{500_000 - number}"])

    for _ in range(BACKLOG // 2):
        add_new_names()
    stepper.start()
    stepper.step()
    waiting = add(queue, ["a", stem, f"{stem}500000", f"{stem}~", "é"])

    # They may miss the round that is under way, during which the backlog triples.
    stepper.starts_until(waiting, 6 * BACKLOG, add_new_names)


def test_a_higher_rank_goes_first_and_interrupts_nothing(project, queue, stepper):
    project.configure(categories={"vip:*": {"rank": 2}, "bulk:*": {"rank": -1}})
    running = add(queue, ["bulk:a", "bulk:b"])
    stepper.start()
    low = add(queue, [f"bulk:{number}" for number in range(4)])
    middle = add(queue, [f"mail:{number}" for number in range(4)])
    high = add(queue, [f"vip:{number}" for number in range(4)])
    wait_until(lambda: queue.details(low[0]).waiting_for.reason == "rank")

    stepper.starts_until(low, 12)

    starts = project.starts()
    groups = [sorted(starts[a:b]) for a, b in itertools.pairwise([0, 2, 6, 10, 14])]
    assert groups == [running, high, middle, low]
