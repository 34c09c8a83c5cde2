from queued.domain.limit import Limit, Usage
from queued.domain.rate import Rate
from queued.processor.dispatch.waiters import Waiters


def waiting(**lines):
    """Each line is its opening time, and then its categories."""
    waiters = Waiters()
    for allowance, (opens_at, *categories) in lines.items():
        for category in categories:
            waiters.add(category, allowance, "api", now=0)
        waiters.shut(allowance, opens_at)
    return waiters


def test_each_allowance_opens_at_its_own_time_and_keeps_its_order():
    waiters = waiting(late=(20, "c"), soon=(10, "b", "a"))
    waiters.add("b", "soon", "api", now=5)

    assert (waiters.next_at, waiters.due(9, count=10)) == (10, [])
    assert waiters.due(10, count=10) == ["b", "a"]
    waiters.remove("a")
    waiters.remove("b")
    assert waiters.next_at == 20


def test_a_long_line_does_not_crowd_out_a_short_one():
    waiters = waiting(flood=(1, *map(str, range(500))), quiet=(2, "q"))

    assert waiters.due(2, count=1) + waiters.due(2, count=1) == ["0", "q"]


def test_one_permit_calls_one_waiter_and_more_only_while_room_is_left():
    waiters = waiting(api=(0, *map(str, range(50))))
    waiters.note_full("api", Limit("api", running=1))
    assert (waiters.next_at, waiters.due(99, count=200)) == (None, [])

    waiters.open("api", room=1)

    assert [len(waiters.due(99, count=200)) for _ in range(4)] == [1, 4, 16, 50]


def test_very_many_waiters_are_passed_unless_a_task_under_another_limit_is_added():
    waiters = waiting(api=(3600, *map(str, range(1000))))
    waiters.note_new_task("1", "api")
    waiters.note_new_task("2", None)

    assert [waiters.was_just_refused(name, now=5) for name in "012"] == [True, True, False]
    assert not waiters.was_just_refused("0", now=11)


def test_a_name_without_a_colon_is_a_family_of_its_own():
    names = ["order:7", "order:8:a", "order", "orders:7"]

    def count(per):
        return len(set(map(Limit("api", running=1, per=per).allowance, names)))

    assert [count(None), count("family"), count("category")] == [1, 3, 4]


def test_an_allowance_is_idle_once_its_starts_and_its_closure_have_run_out():
    limit = Limit("api", Rate(5, 60), per="category")

    assert limit.idle_at(Usage([(100, 1), (110, 1)], closed_until=120)) == 170
    assert limit.idle_at(Usage([(100, 1)], closed_until=700)) == 700


def test_a_category_to_recheck_is_called_once_and_keeps_its_place():
    waiters = waiting(api=(10, "a", "b"))

    waiters.recheck(["a", "other"])

    assert (waiters.next_at, waiters.due(5, count=0)) == (0, [])
    assert [waiters.due(5, count=1) for _ in range(3)] == [["a"], ["other"], []]
    waiters.add("a", "api", "api", now=5)
    assert waiters.due(10, count=10) == ["a", "b"]
