"""`manage.py queue processor`, with real workers."""

import json
import signal

import pytest

from tests.support.waiting import wait_until

COUNTS = ["count", "count.async", "count.shared", "count.async.shared", "count.checkpoint"]
RECEIVER = """
@django.dispatch.receiver(django.tasks.signals.task_finished)
def report(task_result, **_):
    print("finished with", task_result.return_value)
"""


def items(site):
    return sorted(item for (item,) in site.project.sql("SELECT item FROM shop_order"))


@pytest.mark.every_database
def test_a_transactional_service_commits_the_orm_once_however_its_first_trial_ends(site, database):
    assert "Created queued's tables" in site.manage("migrate")
    endings = ["raise", "kill", "swallow", "commit", "callback"]
    ids = [site.queue.add("atomic", {"item": each, "first": each}) for each in endings]
    ids.append(site.queue.add("atomic.async", {"item": "async"}))

    processor = site.start("--workers=1")

    assert [site.queue.wait(task, 60) for task in ids] == [2, 2, 2, 2, 1, None]
    assert items(site) == sorted(["async", *endings, *(f"{each} sql" for each in endings)])
    assert site.queue.count(model="count") == len(endings)
    assert "inner atomic block" in site.queue.history(ids[2])[0].error
    assert "ZeroDivisionError" in processor.stderr
    if database == "postgresql":
        assert site.queue.wait(site.queue.add("isolation"), 60) == "serializable"


@pytest.mark.servers_only
@pytest.mark.parametrize("settings", [{}, {"CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}])
def test_every_kind_of_service_reconnects(site, database_server, settings):
    site.override(default_database=settings, QUEUED={"processor": {"shared_workers": 1}})
    site.manage("migrate")
    site.start("--workers=1")

    for number in range(2):
        counts = [site.queue.add(model) for model in COUNTS]
        atomic = site.queue.add("atomic", {"item": str(number)})
        assert [site.queue.wait(task, 60) for task in (*counts, atomic)] == [number * 2] * 5 + [1]
        database_server.kill_connections(site.project.database_url.rpartition("/")[2])


@pytest.mark.any_database
def test_a_reload_reads_the_settings_anew_and_refuses_wrong_ones(site):
    site.manage("migrate")
    processor = site.start()

    site.override(QUEUED={"procesor": {}})
    processor.signal(signal.SIGHUP)
    refusal = processor.wait_for_log("reload failed, so nothing has changed")
    site.override(QUEUED={"schedules": {"often": {"cron": "* * * * * *", "model": "count"}}})
    processor.signal(signal.SIGHUP)

    assert 'did you mean "processor"' in refusal["reason"]
    wait_until(lambda: site.queue.count(status="Complete"), "a scheduled task")
    assert processor.stop() == 0


@pytest.mark.parametrize("site", ["6"], indirect=True)
def test_django_tasks_run_side_by_side_and_in_order_by_queue_name(site):
    site.manage("migrate")
    processor = site.start("--workers=2")
    script = """if True:
        import json
        from queued.django import queue
        from shop import tasks, views

        results = [tasks.meet.enqueue("a", "b"), tasks.meet.enqueue("b", "a")]
        results += [tasks.create.using(queue_name="customer:7").enqueue(n) for n in "edcba"]
        results += [tasks.succeed_on.enqueue(2), tasks.succeed_async_on.enqueue(2)]
        results.append(views.declared_in_a_view.enqueue())
        for result in results:
            queue.wait(int(result.id), 60)
            result.refresh()
        tasks.add.enqueue(1, "a")
        print(json.dumps([result.return_value for result in results]))
    """

    values = json.loads(site.manage("shell", "-v0", "-c", script))

    assert values == [None, None, *"edcba", ["8", 1], ["9", 1], "found"]
    assert site.project.sql("SELECT item FROM shop_order ORDER BY id") == [(n,) for n in "edcba"]
    processor.wait_for_log("Task id=11 path=shop.tasks.add state=FAILED")


@pytest.mark.any_database
@pytest.mark.parametrize("site", ["6"], indirect=True)
def test_a_worker_sends_signals_to_the_projects_receivers(site):
    with (site.project.path / "shop/tasks.py").open("a") as tasks:
        tasks.write(RECEIVER)
    site.manage("migrate")
    site.queue.add("shop.tasks.add", {"args": [1, 2]})
    site.queue.add("shop.tasks.create", {"args": ["kettle"]})

    output = site.manage("queue", "processor", "--stop-when-empty")

    assert "finished with 3" in output
    assert "finished with kettle" in output


@pytest.mark.postgresql_only
def test_a_project_with_its_own_file_and_hooks_keeps_working(site, postgres):
    hooks = {
        "worker_start": "mysite.queue_hooks:set_up",
        "around_task": "mysite.queue_hooks:fresh_connections",
    }
    site.override(default_database={"CONN_MAX_AGE": 0}, QUEUED={"hooks": hooks})
    site.manage("migrate")
    site.project.configure(imports=["shop.services"], hooks=hooks)
    processor = site.project.start("--workers=1")

    for _ in range(2):
        assert site.queue.wait(site.queue.add("count.async"), 60) == 0
        postgres.kill_connections(site.project.database_url.rpartition("/")[2])

    processor.stop()
    site.start("--workers=1")
    assert site.queue.wait(site.queue.add("atomic", {"item": "a"}), 60) == 1


def test_a_record_inside_atomic_is_refused(site):
    site.manage("migrate")
    task_id = site.queue.add("in_atomic")

    site.manage("queue", "processor", "--stop-when-empty")

    task = site.queue.get(task_id)
    assert (task.final, task.error_type) == (True, "CheckpointError")
    assert "atomic()" in task.error


@pytest.mark.any_database
@pytest.mark.parametrize("site", ["6"], indirect=True)
def test_only_final_errors_reach_the_admins(site):
    mails = site.project.path / "mails"
    backend = "django.core.mail.backends.filebased.EmailBackend"
    site.override(ADMINS=["ops@example.com"], EMAIL_BACKEND=backend, EMAIL_FILE_PATH=str(mails))
    site.manage("migrate")
    recovers = site.queue.add("shop.tasks.succeed_on", {"attempt": 3})
    site.queue.add("shop.tasks.succeed_on", {"attempt": 9}, max_executions=2)
    site.queue.add("create", max_executions=2)

    site.manage("queue", "processor", "--stop-when-empty")

    sent = "".join(path.read_text() for path in mails.iterdir())
    assert (site.queue.get(recovers).status, sent.count("Subject:")) == ("Complete", 2)
    assert "Task 2 (shop.tasks.succeed_on) has failed for good" in sent
    assert "KeyError: 'item'" in sent and "Traceback (most recent call last)" in sent


@pytest.mark.any_database
def test_a_mail_backend_that_raises_does_not_stop_the_processor(site):
    site.override(ADMINS=[["Ops", "ops@example.com"]], EMAIL_BACKEND="no.such.Backend")
    site.manage("migrate")
    site.queue.add("create", max_executions=1)

    assert "final error not reported" in site.manage("queue", "processor", "--stop-when-empty")
