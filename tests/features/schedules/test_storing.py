"""`schedule`, `unschedule` and `schedules`, in Python, on the command line and in the dashboard."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy.ext.asyncio import AsyncSession

from queued import AsyncQueue, InvalidInput, Queue
from tests.features.client.test_async import engines
from tests.support.dashboard import Visitor, open_app
from tests.support.schedules import Peer

YEARLY = "0 3 1 1 *"


def names(found):
    return [each.name for each in found]


@pytest.mark.every_database
def test_a_schedule_is_stored_listed_and_removed(queue):
    paris = ZoneInfo("Europe/Paris")
    queue.schedule("report:7", YEARLY, "echo", {"tenant": 7}, run_category="t:7", timezone=paris)

    configured, stored = queue.schedules(2)

    assert (configured.name, configured.stored, stored.stored) == ("nightly", False, True)
    assert (stored.payload, stored.run_category, stored.last_tick) == ({"tenant": 7}, "t:7", None)
    assert [f"{tick:%m-%d %H:%M%z}" for tick in stored.upcoming] == ["01-01 03:00+0100"] * 2
    assert datetime.now(UTC) < stored.upcoming[0] < stored.upcoming[1]
    assert [queue.unschedule(name) for name in ("REPORT:7", *["report:7"] * 2)] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("cron", "timezone", "is_kept"),
    [
        (YEARLY, "UTC", True),
        ("0 3 1 January *", None, True),
        ("0 4 1 1 *", "UTC", False),
        (YEARLY, "Asia/Tokyo", False),
    ],
)
@pytest.mark.every_database
def test_a_replacement_keeps_the_next_tick_of_the_same_line(
    queue, make_due, cron, timezone, is_kept
):
    queue.schedule("a", YEARLY, "echo", {"v": 1}, run_category="old")
    make_due()

    queue.schedule("a", cron, "fail", timezone=timezone)

    [found] = queue.schedules(offset=1)
    assert (found.model, found.payload, found.run_category) == ("fail", {}, "default")
    assert (found.upcoming[0].year == 2020) == is_kept


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cron": "61 * * * *"}, "not a cron line"),
        ({"cron": "0 0 30 2 *"}, "0 0 30 2"),
        ({"cron": ""}, "not a cron line"),
        ({"cron": "* * * * *\0"}, "not a cron line"),
        ({"cron": 5}, "cron must be a line"),
        ({"cron": "1," * 600}, "longer than the limit"),
        ({"timezone": "europe/pariss"}, "Europe/Paris"),
        ({"timezone": "../zone"}, "not a time zone"),
        ({"timezone": 2}, "timezone must be text"),
        ({"name": ""}, "name must be text"),
        ({"name": "nightly"}, "is in the configuration file"),
        ({"model": None}, "model"),
        ({"payload": [1]}, "payload"),
        ({"run_category": "x" * 256}, "run_category is longer"),
    ],
)
def test_bad_input_is_refused_at_the_call(queue, given, message):
    with pytest.raises(InvalidInput, match=message):
        queue.schedule(**{"name": "a", "cron": YEARLY, "model": "echo"} | given)

    assert names(queue.schedules()) == ["nightly"]


def test_a_client_without_the_file_knows_its_names_from_the_processors(project, queue):
    Peer(queue, queue.config.schedules).cycle()

    with Queue(project.database_url) as bare:
        for call in (
            lambda: bare.schedule("nightly", YEARLY, "e"),
            lambda: bare.unschedule("nightly"),
        ):
            with pytest.raises(InvalidInput, match="is in the configuration file"):
                call()


@pytest.mark.parametrize("kind", ["sqlalchemy", "driver"])
@pytest.mark.every_database
def test_they_share_the_fate_of_the_callers_transaction(project, queue, kind):
    opened = project.engine.connect() if kind == "sqlalchemy" else project.engine.raw_connection()
    mine = opened if kind == "sqlalchemy" else opened.driver_connection
    seen = []
    for change in (
        lambda: queue.schedule("a", YEARLY, "one", connection=mine),
        lambda: queue.schedule("a", "@daily", "two", connection=mine),
        lambda: queue.unschedule("a", connection=mine),
    ):
        for end in mine.rollback, mine.commit:
            change()
            end()
            seen.append("".join(each.model for each in queue.schedules(offset=1)))
    opened.close()

    assert seen == ["", "one", "one", "two", "two", ""]


def test_the_async_client(project):
    async def main(engine):
        async with AsyncQueue(engine) as ours, AsyncSession(engine) as mine:
            await ours.schedule("a", YEARLY, "echo", timezone="Asia/Tokyo", connection=mine)
            await mine.commit()
            [found] = await ours.schedules()
            assert (await ours.get(await ours.run_schedule("a"))).model == "echo"
            assert (found.timezone, await ours.unschedule("a", connection=mine)) == (
                "Asia/Tokyo",
                True,
            )
            await mine.commit()
            assert not await ours.unschedule("a")
        await engine.dispose()

    for engine in engines(project):
        asyncio.run(main(engine))


@pytest.mark.every_database
def test_rivals_can_store_and_remove_one_name(queue):
    def change(n):
        return queue.schedule("a", f"{n} 3 * * *", "echo") if n % 3 else queue.unschedule("a")

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(change, range(60)))
    change(1)

    assert [each.cron for each in queue.schedules(offset=1)] == ["1 3 * * *"]


@pytest.mark.also_on_mysql
def test_search_and_pages(queue):
    for name in "b", "Été 100%", "a_night":
        queue.schedule(name, YEARLY, "shop.Report", run_category=f"tenant:{len(name)}")

    assert names(queue.schedules(limit=2)) == ["nightly", "a_night"]
    assert names(queue.schedules(offset=2, limit=5)) == ["b", "Été 100%"]
    assert names(queue.schedules(search="NIGHT")) == ["nightly", "a_night"]
    assert names(queue.schedules(search="report", offset=1, limit=1)) == ["b"]
    for text, found in ("%", "Été 100%"), ("Été", "Été 100%"), ("_", "a_night"), ("nt:1", "b"):
        assert names(queue.schedules(search=text)) == [found]
    for text in "été", "ÉTÉ":
        assert names(queue.schedules(search=text)) == ["Été 100%"]


def test_the_commands(project, queue, make_due, processor):
    words = "schedule", "report:7", YEARLY, "echo", '{"tenant": 7}', "--category", "tenant:7"
    assert "03:00:00 JST" in project.invoke(*words, "--timezone", "Asia/Tokyo").stdout
    for _ in range(3):
        make_due()
        processor.get_task()

    [_, listed] = project.report("schedules")
    assert listed.items() >= {"payload": {"tenant": 7}, "skipped": 2, "skipping": True}.items()
    assert "skipping (2 ticks)" in project.invoke("schedules").stdout
    assert "first 1" in project.invoke("schedules", "--limit", 1).stderr
    assert project.report(*words)["timezone"] == "UTC"
    assert "no service" in project.invoke("schedule", "a", YEARLY, "ecko", exit_code=2).stderr
    assert "cron line" in project.invoke("schedule", "a", "often", "echo", exit_code=2).stderr
    assert project.report("unschedule", "report:7") == {"removed": True}
    assert "no schedule" in project.invoke("unschedule", "report:7").stdout


@pytest.mark.any_database
def test_the_dashboard_has_pages_and_a_search(queue):
    for n in range(60):
        queue.schedule(f"<b>report:{n:02}", YEARLY, "echo")
    visitor = Visitor(open_app(queue))

    assert len(visitor.open("/schedules").rows()) == 50
    assert [row[0] for row in visitor.click("Next").rows()][::10] == [
        "<b>report:49 Stored",
        "<b>report:59 Stored",
    ]
    assert len(visitor.open("/schedules?search=REPORT").click("Next").rows()) == 10
    assert "No schedule matches" in visitor.open("/schedules?search=nothing").text()
    visitor.open("/schedules?page=0", 400)
    assert "Run now" not in Visitor(open_app(queue, read_only=True)).open("/schedules").text()


@pytest.mark.parametrize("name", ["nightly", "report:7"])
def test_run_now_adds_one_task_and_leaves_the_next_tick(queue, name):
    queue.schedule("report:7", YEARLY, "echo", {"tenant": 7})
    [before] = queue.schedules(search=name)
    visitor = Visitor(open_app(queue))

    def run_now():
        return (
            visitor.open(f"/schedules?search={name}")
            .click(f"Run now {name}")
            .confirm()
            .text("body")
        )

    assert "Added task" in run_now()
    assert "Added nothing" in run_now()
    [task], [after] = queue.list(), queue.schedules(search=name)
    assert (task.payload, task.id) == (before.payload, after.last_task_id)
    assert after.upcoming == before.upcoming
    queue.cancel(task.id)
    assert queue.run_schedule(name) > task.id
    with pytest.raises(InvalidInput, match='no schedule "gone"'):
        queue.run_schedule("gone")
