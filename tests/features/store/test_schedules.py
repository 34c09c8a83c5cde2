"""Each tick fires once, whatever the clock does. The tests are the clock."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from queued import Queue
from queued.config.settings import ScheduleSettings
from tests.support.schedules import Peer

PARIS = ZoneInfo("Europe/Paris")


@pytest.fixture
def project(module_project):
    module_project.queue.count()  # creates the tables
    module_project.sql("DELETE FROM queue_stored_schedules")
    return module_project


@pytest.fixture
def fired(queue):
    """Look at the schedule at each instant, and return those at which it added a task."""

    def look(cron, instants, finish=True):
        settings = ScheduleSettings(cron=cron, model="echo", timezone="Europe/Paris")
        found = []
        for instant in instants:
            tick = Peer(queue, {"job": settings}).cycle(instant).get("job")
            if tick and tick.added:
                found.append(datetime.fromtimestamp(instant, PARIS).strftime("%d %H:%M%z"))
                if finish:
                    queue.cancel(tick.added)
        return found

    return look


def at(text):
    return int(datetime.fromisoformat(text).timestamp())


def half_hours(start, hours):
    return range(at(start), at(start) + hours * 3600, 1800)


def test_a_time_of_day_that_spring_skips_fires_when_the_clock_lands(fired):
    instants = half_hours("2026-03-29T00:00+01:00", 28)

    assert fired("30 2 * * *", instants) == ["29 03:00+0200", "30 02:30+0200"]


def test_a_time_of_day_that_autumn_repeats_fires_once(fired):
    instants = half_hours("2026-10-25T00:00+02:00", 28)

    assert fired("30 2 * * *", instants) == ["25 02:30+0200", "26 02:30+0100"]


def test_an_hourly_schedule_fires_in_both_passes_of_the_repeated_hour(fired):
    instants = half_hours("2026-10-25T01:30+02:00", 3)

    assert fired("0 * * * *", instants) == ["25 02:00+0200", "25 02:00+0100", "25 03:00+0100"]


def test_a_clock_that_steps_back_repeats_no_tick(fired):
    instants = [*half_hours("2026-01-05T09:30+01:00", 2), *half_hours("2026-01-05T08:30+01:00", 4)]

    assert fired("0 * * * *", instants) == ["05 10:00+0100", "05 11:00+0100", "05 12:00+0100"]


def test_missed_ticks_become_one(fired):
    instants = [at("2026-01-05T09:30+01:00"), *[at("2026-01-09T09:40+01:00")] * 3]

    assert fired("0 * * * *", instants) == ["09 09:40+0100"]


def test_a_tick_is_skipped_while_the_last_task_is_unfinished(fired, queue):
    assert len(fired("0 * * * *", half_hours("2026-01-05T09:30+01:00", 2), finish=False)) == 1
    queue.cancel(all=True)

    assert fired("0 * * * *", half_hours("2026-01-05T11:30+01:00", 1)) == ["05 12:00+0100"]


def test_a_changed_line_applies_from_then_on(fired):
    fired("0 0 1 1 *", [at("2026-01-05T09:00+01:00")])

    assert fired("0 * * * *", half_hours("2026-01-05T09:30+01:00", 1)) == ["05 10:00+0100"]


def test_a_processor_started_from_cron_fires_what_is_due(project):
    project.configure(
        schedules={"job": {"cron": "0 0 1 1 *", "model": "echo", "payload": {"n": 1}}}
    )
    with Queue.from_config(project.config_file) as queue:
        queue.cancel(all=True)
        Peer(queue, queue.config.schedules).cycle(at("2019-06-01T00:00Z"))
        assert queue.schedules()[0].upcoming[0].year == 2020

        project.drain()

        [schedule] = queue.schedules(upcoming=2)
        assert queue.wait(schedule.last_task_id, timeout=0) == {"n": 1}
        assert sum(minute.completed for minute in queue.activity(buckets=5)) == 1
        assert {label: total.completed for label, total in queue.totals().items()} == {"other": 1}
    year = datetime.now(UTC).year
    assert schedule.upcoming == [datetime(year + n, 1, 1, tzinfo=UTC) for n in (1, 2)]
    assert schedule.last_status == "Complete"


def test_a_missed_tick_of_the_old_line_does_not_fire_for_the_new_one(fired):
    fired("0 * * * *", [at("2026-01-05T09:30+01:00")])

    assert fired("0 12 * * *", half_hours("2026-01-05T11:00+01:00", 2)) == ["05 12:00+0100"]


def test_a_line_that_is_only_spelt_differently_keeps_its_missed_tick(fired):
    fired("0 10 * * MON", [at("2026-01-05T09:30+01:00")])

    assert fired("0 0 10 * * 1", [at("2026-01-05T11:00+01:00")]) == ["05 11:00+0100"]


def test_processors_that_disagree_on_a_line_fire_their_own_ticks_and_a_common_one_once(queue):
    peers = [
        Peer(queue, {"job": ScheduleSettings(cron=f"0,{minute} * * * *", model=f"at {minute}")})
        for minute in (20, 40)
    ]
    found = []
    for minute in range(10, 130, 10):
        peers.reverse()
        for peer in peers:
            for tick in peer.cycle(at("2026-01-05T09:00Z") + minute * 60).values():
                found.append((minute, queue.get(tick.added).model))
                queue.cancel(tick.added)

    assert [minute for minute, _ in found] == [20, 40, 60, 80, 100, 120]
    assert [model for minute, model in found if minute % 60] == ["at 20", "at 40"] * 2


def test_an_entry_is_fired_by_those_that_have_it_whatever_a_peer_does(queue):
    start = at("2026-01-05T09:30Z")
    owner = Peer(queue, {"job": ScheduleSettings(cron="0 * * * *", model="echo")})
    owner.cycle(start)

    assert Peer(queue, {}).cycle(start + 3600) == {}
    assert queue.cancel(owner.cycle(start + 3600)["job"].added)


def test_a_schedule_can_move_from_the_file_to_the_database_while_a_processor_has_it(queue):
    entry = {"job": ScheduleSettings(cron="0 * * * *", model="echo")}
    queue.schedule("job", "0 0 1 1 *", "stored")

    Peer(queue, entry).cycle()
    Peer(queue, {}).cycle()

    assert [each.model for each in queue.schedules() if each.stored] == ["stored"]


@pytest.mark.parametrize(("categories", "fires"), [([], False), (["mail"], True)])
def test_a_removed_schedule_misses_no_ticks_unless_it_was_another_processors(
    fired, queue, categories, fires
):
    fired("0 * * * *", [at("2026-01-05T09:30+01:00")])

    Peer(queue, {}, categories).cycle()

    assert bool(fired("0 * * * *", [at("2026-01-09T09:40+01:00")])) == fires


def test_a_schedule_that_was_removed_for_a_run_does_not_fire_when_it_is_back(project):
    entry = {"job": {"cron": "0 0 1 1 *", "model": "echo", "run_category": "back"}}
    project.configure(schedules=entry)
    project.drain()
    project.configure(schedules=None)
    project.drain()
    project.sql("UPDATE queue_stored_schedules SET next_at = '2020-01-01'")
    project.configure(schedules=entry)

    project.drain()

    assert project.queue.count(category="back") == 0
