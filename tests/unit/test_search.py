"""Which category goes next, with a dictionary in place of the index of ready tasks."""

import random
from collections import Counter, defaultdict, deque
from itertools import count

import pytest

from queued.domain.category_filter import CategoryFilter
from queued.domain.rules import Rules
from queued.processor.dispatch.search import CategorySearch, Scan


class Queue:
    def __init__(self, categories=None, paused=()):
        rules = Rules(categories=categories or {})
        names = CategoryFilter()
        names.refresh([], rules, list(paused), 0.0)
        self.search = CategorySearch(names.by_rank, rules)
        self.ready = defaultdict(deque)
        self.blocked = set()
        self.names_read = self.newest = 0
        self.now = 1000.0

    def add(self, *names, each=1):
        for name in names:
            self.ready[name].extend(range(self.newest + 1, self.newest + 1 + each))
            self.newest += each
        self.search.wake()

    def read(self, low, high, size, newest):
        names = [n for n, ids in self.ready.items() if ids and ids[0] <= (newest or self.newest)]
        page = sorted(name for name in names if low <= name < high)[:size]
        self.names_read += len(page)
        return [(name, None) for name in page]

    def cycle(self, capacity=1, seconds=0.01):
        """Run one task of each category found, and look ahead as the planner does."""
        self.now += seconds
        scan = Scan(self.read, lambda name, _: name not in self.blocked, self.now, self.newest)
        started = [name for name in self.search.take(scan, capacity) if self.ready[name]]
        for name in started:
            self.ready[name].popleft()
        self.search.note_work([name for name in started if self.ready[name]], self.now)
        self.search.put_back(self.search.take(scan, 1))
        return started

    def run(self, cycles, capacity=1):
        return [name for _ in range(cycles) for name in self.cycle(capacity)]


@pytest.mark.parametrize("name", ["alpha", "mail", "hook"])
@pytest.mark.parametrize("size", [3, 12, 2000])
def test_a_busy_family_delays_another_no_more_than_one_category_would(name, size):
    queue = Queue()
    queue.add(*(f"hook:{n}" for n in range(size)), each=50)
    queue.run(7)

    queue.add(name)

    assert name in queue.run(3)


@pytest.mark.parametrize("capacity", [1, 4])
def test_families_get_equal_shares_whatever_their_size(capacity):
    queue = Queue()
    queue.add(*(f"a:{n}" for n in range(300)), *(f"b:{n}" for n in range(8)), each=100)

    shares = Counter(name[0] for name in queue.run(60, capacity))

    assert shares["a"] == pytest.approx(shares["b"], abs=capacity)


@pytest.mark.parametrize("waiting", ["a", "order:0", "order:9", "z"])
@pytest.mark.parametrize("separator", [":", "-"])
def test_names_that_keep_arriving_ahead_of_the_cursor_starve_nobody(waiting, separator):
    queue, numbers = Queue(), count(100_000)
    waiting = waiting.replace(":", separator)
    queue.add(*(f"order{separator}{next(numbers)}" for _ in range(40)))
    queue.run(5)
    queue.add(waiting)

    started = []
    for _ in range(120):
        queue.add(f"order{separator}{next(numbers)}")
        started += queue.cycle()

    assert waiting in started


def test_a_higher_rank_goes_first_even_within_a_family():
    queue = Queue({"mail:vip": {"rank": 5}, "bulk*": {"rank": -1}})
    queue.add("bulk", "mail:1", "mail:vip", "mail:z", each=2)

    started = queue.run(14)

    assert started[:2] == ["mail:vip"] * 2
    assert sorted(started[2:6]) == ["mail:1", "mail:1", "mail:z", "mail:z"]
    assert started[6:] == ["bulk"] * 2


def test_it_slows_down_among_categories_that_cannot_start_yet_serves_a_known_one_at_once():
    queue = Queue()
    queue.blocked = {f"tenant:{n}" for n in range(5000)}
    queue.add(*queue.blocked)
    for _ in range(20):
        queue.search.wake()
        queue.cycle(seconds=0.05)
    assert queue.names_read < 5000

    queue.add("tenant:new")
    queue.search.note_work(["tenant:new"], queue.now)

    assert queue.cycle(seconds=0) == ["tenant:new"]


def test_a_slow_index_spaces_the_rounds_out_yet_a_known_category_is_served_at_once():
    queue, rounds = Queue(), []

    def take():
        scan = Scan(read, lambda *_: True, queue.now, 0, wasted=0.025)
        return queue.search.take(scan, 1)

    def read(*_):
        rounds.append(queue.now)
        return []

    for _ in range(300):
        queue.now += 0.01
        queue.search.wake()
        take()
    queue.search.note_work(["order:7"], queue.now)

    assert take() == ["order:7"]
    assert 2 <= len([at for at in rounds if at > rounds[0] + 0.5]) <= 4


@pytest.mark.parametrize("seed", range(30))
def test_it_rests_only_once_every_task_that_may_start_has(seed):
    chance = random.Random(seed)
    queue = Queue({"c:*": {"rank": 1}, "a:7": {"rank": 2}}, paused=["b:1*"])
    prefixes = ["a:", "b:", "c:", "d", "a", *(f"t{n}:" for n in range(chance.randint(0, 40)))]
    for _ in range(10):
        for _ in range(chance.randint(0, 40)):
            queue.add(
                f"{chance.choice(prefixes)}{chance.randint(0, 50)}", each=chance.randint(1, 3)
            )
        queue.run(chance.randint(0, 10), chance.randint(1, 30))

    while queue.search.has_more(queue.now):
        assert not any(name.startswith("b:1") for name in queue.cycle(chance.randint(1, 30)))

    assert all(name.startswith("b:1") for name, ids in queue.ready.items() if ids)


def test_a_search_that_paused_among_a_peers_categories_finds_one_once_its_pause_is_ended():
    queue = Queue()
    names = [f"c{n}" for n in range(400)]
    queue.add(*names)
    queue.blocked.update(names)
    while queue.search.has_more(queue.now):
        assert queue.cycle(seconds=0) == []
    queue.blocked.clear()
    queue.search.wake()
    assert queue.cycle(seconds=0) == []

    queue.search.end_pauses()

    assert len(queue.cycle(seconds=0)) == 1
