"""Nothing that a task sets in Django reaches the next one, and its work is done once."""

import json

import pytest

from tests.support.sessions import add_tasks, assert_isolated, session_of
from tests.support.waiting import wait_until

STATE = """
from django.core.cache import caches
from django.urls import get_script_prefix, get_urlconf, set_script_prefix, set_urlconf
from django.utils import timezone, translation

timezone.activate("Europe/Oslo")

def switch():
    zone = timezone.get_current_timezone_name()
    seen = [translation.get_language(), zone, get_script_prefix(), get_urlconf()]
    translation.activate("de")
    timezone.activate("Asia/Tokyo")
    set_script_prefix("/acme/")
    set_urlconf("acme.urls")
    return seen

async def switch_async():
    return switch()

for name, function in ("sync", switch), ("async", switch_async):
    service(name)(function)
    service(f"{name}.shared", shared=True)(function)
    service(f"{name}.transactional", transactional=True)(function)

@service("cache")
def cache():
    client = caches["default"]
    client.uses = getattr(client, "uses", 0) + 1
    return client.uses

@service("callback", transactional=True)
def callback():
    translation.activate("de")
    transaction.on_commit(lambda: create({"item": translation.get_language()}))

@service("unclosed", max_executions=1)
def unclosed():
    transaction.atomic().__enter__()
    create({"item": "lost"})

service("unclosed.transactional", transactional=True, max_executions=1)(unclosed)
"""
SQL = """
from asgiref.sync import sync_to_async
from django.db.backends.signals import connection_created
from django.dispatch import receiver

@receiver(connection_created)
def set_up(connection, **_):
    if connection.vendor == "postgresql":
        connection.cursor().execute("SET app.tenant = 'shop'")

def run(payload):
    values = []
    with connection.cursor() as cursor:
        for statement in payload["sql"]:
            cursor.execute(statement)
            values += [row[0] for row in cursor.fetchall()] if cursor.description else []
    if payload.get("fail"):
        raise ValueError
    return [*values, "é😀\\\\"]

service("sql")(run)
service("sql.shared", shared=True)(run)
service("sql.transactional", transactional=True)(run)

@service("sql.async")
async def run_async(payload):
    return await sync_to_async(run)(payload)
"""
MAILS = """
import datetime

from queued import Fail

@task
def mail(kind):
    Order.objects.create(item=f"{kind} {time.time()}")
    if kind == "fail":
        raise Fail("no address")
    return datetime.datetime(2026, 1, 2) if kind == "date" else object()

@task
async def mail_async():
    await Order.objects.acreate(item=f"async {time.time()}")
    return datetime.date(2026, 1, 2)

@django.dispatch.receiver(django.tasks.signals.task_finished)
def report(task_result, **_):
    raise ConnectionError("no metrics")
"""


def append(site, file, source):
    with (site.project.path / file).open("a") as module:
        module.write(source)


def items(site):
    return sorted(item.split()[0] for (item,) in site.project.sql("SELECT item FROM shop_order"))


@pytest.mark.any_database
def test_each_kind_of_task_starts_from_the_state_after_the_imports(site):
    append(site, "shop/services.py", STATE)
    site.override(FORCE_SCRIPT_NAME="/shop", QUEUED={"processor": {"shared_workers": 1}})
    site.manage("migrate")
    kinds = ["", ".shared", ".transactional"]
    models = [name + kind for name in ("sync", "async") for kind in kinds]
    ids = [site.queue.add(model) for model in models * 2]
    caches = [site.queue.add("cache") for _ in range(2)]
    unclosed = [site.queue.add(model) for model in ("unclosed", "unclosed.transactional")]
    site.queue.add("callback")

    site.manage("queue", "processor", "--stop-when-empty", "--workers=1")

    assert [site.queue.wait(each) for each in ids] == [
        ["en-us", "Europe/Oslo", "/shop/", None]
    ] * 12
    assert [site.queue.wait(each) for each in caches] == [1, 2]
    assert all("left an atomic block open" in site.queue.get(each).error for each in unclosed)
    assert items(site) == ["de"]


def assert_sessions_are_reset(site, **settings):
    append(site, "shop/services.py", SQL)
    processor = {"workers": 1, "shared_workers": 1, "tasks_per_worker": 1}
    site.override(default_database=settings, QUEUED={"processor": processor})
    site.manage("migrate")
    session = session_of(site.project)
    models = ["sql", "sql.shared", "sql.transactional", "sql.async"]
    looks = [add_tasks(site.queue, session, model) for model in models]
    same = [site.queue.add(model, {"sql": [session.identity]}) for model in models[::2] * 2]

    site.manage("queue", "processor", "--stop-when-empty")

    for each in looks:
        assert_isolated(site.queue, each)
    return {site.queue.wait(each)[0] for each in same[2:]}


@pytest.mark.also_on_mysql
def test_a_persistent_connection_is_reset_after_each_task(site):
    assert len(assert_sessions_are_reset(site, CONN_MAX_AGE=None)) == 1


@pytest.mark.every_database
def test_a_task_does_not_change_how_its_own_success_is_stored(site):
    assert len(assert_sessions_are_reset(site)) <= 2


@pytest.mark.postgresql_only
def test_by_default_a_connection_is_kept_from_task_to_task_but_not_while_idle(site):
    append(site, "shop/services.py", SQL)
    site.manage("migrate")
    ids = [site.queue.add("sql", {"sql": ["SELECT pg_backend_pid()"]}) for _ in range(20)]

    site.start("--workers=1")

    pids = {site.queue.wait(each, 60)[0] for each in ids}
    assert len(pids) < 5
    connected = "SELECT 1 FROM pg_stat_activity WHERE pid = ANY(:pids)"
    wait_until(lambda: not site.project.sql(connected, pids=list(pids)))


@pytest.mark.postgresql_only
def test_a_kept_connection_follows_its_settings_and_forgets_what_its_driver_was_told(site):
    source = """
@service("tenant")
def tenant(payload):
    connection.settings_dict["OPTIONS"]["application_name"] = payload["name"]
    connection.ensure_connection()
    show = "SELECT current_setting('application_name'), current_setting('search_path')"
    seen = connection.connection.execute(show).fetchone()
    connection.connection.execute("SET search_path TO acme")
    return seen
"""
    append(site, "shop/services.py", source)
    site.manage("migrate")
    ids = [site.queue.add("tenant", {"name": name}) for name in "aaabb"]

    site.manage("queue", "processor", "--stop-when-empty", "--workers=1")

    assert [site.queue.wait(each) for each in ids] == [[n, '"$user", public'] for n in "aaabb"]


@pytest.mark.postgresql_only
def test_a_connection_is_reset_before_it_returns_to_the_pool(site):
    pool = {"min_size": 1, "max_size": 1}

    assert len(assert_sessions_are_reset(site, OPTIONS={"pool": pool})) == 1


@pytest.mark.postgresql_only
def test_in_a_tests_transaction_a_task_leaves_the_tests_own_settings(site):
    append(site, "shop/services.py", SQL)
    site.manage("migrate")
    script = """if True:
        import json
        from django.db import connection, transaction
        from queued.django import queue
        from queued.testing import drain

        with transaction.atomic():
            connection.cursor().execute("SET search_path TO public, test; SET app.login = 'ada'")
            queue.add("sql.transactional", {"sql": ["SET search_path TO acme"]})
            queue.add("sql.transactional", {"sql": ["SHOW search_path", "SHOW app.login"]})
            print(json.dumps(drain(queue)[1].result[:2]))
    """

    assert json.loads(site.manage("shell", "-v0", "-c", script)) == ["public, test", "ada"]


@pytest.mark.any_database
@pytest.mark.parametrize("site", ["6"], indirect=True)
def test_neither_its_result_nor_a_receiver_repeats_a_django_task(site):
    append(site, "shop/tasks.py", MAILS)
    site.manage("migrate")
    for kind in "date", "object", "fail":
        site.queue.add("shop.tasks.mail", {"args": [kind]})
    site.queue.add("shop.tasks.mail_async")

    output = site.manage("queue", "processor", "--stop-when-empty")

    assert items(site) == ["async", "date", "fail", "object"]
    assert "no metrics" in output
    script = """if True:
        import json
        from django.tasks import default_task_backend as backend

        results = [backend.get_result(id) for id in "124"]
        print(json.dumps([[r.status, r.return_value, len(r.errors)] for r in results]))
    """
    assert json.loads(site.manage("shell", "-v0", "-c", script)) == [
        ["SUCCESSFUL", "2026-01-02T00:00:00", 0],
        ["SUCCESSFUL", None, 1],
        ["SUCCESSFUL", "2026-01-02", 0],
    ]
