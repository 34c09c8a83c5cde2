"""The upgrade waits for the processors of older releases, and shuts them out afterwards."""

import os
import signal
import subprocess
import time

import pytest

from queued.errors import OlderProcessorRunning
from queued.store import schema
from tests.features.deploy.test_systemd import notify_socket, receive
from tests.features.upgrade.contents import definitions
from tests.support.assertions import assert_clear_message
from tests.support.waiting import wait_until

pytestmark = pytest.mark.also_on_mysql

WAITING = "waiting to upgrade the tables"
# Opens the queue now, and registers as a processor only once the gate is open.
LATECOMER = """
    import probes
    from queued import Processor, Queue

    queue = Queue.from_config()
    queue.count()
    print("ready", flush=True)
    probes.pass_gate()
    print(Processor(queue).get_task())
"""


def test_restarting_hosts_in_turn_upgrades_them(project, release):
    project.configure(processor={"workers": 1})
    first, last = release.start("--name", "first"), release.start("--name", "last")
    assert first.stop() == 0
    before = definitions(project)

    new = project.spawn("processor", "--name", "first")

    assert '"last"' in new.wait_for_log(WAITING)["reason"]
    assert_clear_message(project.invoke("db", "upgrade", exit_code=78), '"last"', "stop it")
    with pytest.raises(OlderProcessorRunning):
        project.queue.add("echo")
    project.sql("INSERT INTO queue (model) VALUES ('block'), ('echo')")
    assert project.wait_for_start(1)["pid"] in [each.pid for each in last.descendants()]
    assert project.report("db", "upgrade", "--sql")["from"] == release.format
    assert definitions(project) == before

    last.signal(signal.SIGTERM)
    last.wait_for_log("processor stopping")
    project.open_gate()

    assert last.wait() == 0
    new.wait_for_log("tables upgraded")
    project.wait_for(2, "Complete")
    assert project.starts() == [1, 2]
    assert len(new.logs(WAITING)) == 1


@pytest.mark.any_database
def test_a_processor_that_waits_answers_systemd_and_stops_cleanly(project, last_release):
    last_release.start("--name", "old")
    with notify_socket() as (manager, address):
        new = project.spawn("processor", env={"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "300000"})
        receive(manager, "READY=1")
        new.wait_for_log(WAITING)
        receive(manager, "WATCHDOG=1")
        workers = new.descendants()

        assert new.stop() == 0

    assert "Traceback" not in new.stderr
    wait_until(lambda: not any(each.is_running() for each in workers), "its workers to end")
    assert project.report("db", "upgrade", "--sql")["from"] == "0002"


def test_a_frozen_processor_is_taken_over_by_its_own_rules_and_cannot_go_on(project, release):
    project.configure(processor={"lease": "3s"}, services={"block": {"max_executions": 1}})
    project.sql("INSERT INTO queue (model) VALUES ('block'), ('echo')")
    old = release.start("--name", "old")
    project.wait_for_start(1)
    # SQLite cannot take the write lock from a process that is frozen with it.
    with project.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE queue_version SET version_num = version_num")
        old.signal(signal.SIGSTOP)
    project.configure(services=None)

    wait_until(lambda: project.invoke("db", "upgrade", exit_code=None).exit_code == 0)
    old.signal(signal.SIGCONT)

    wait_until(lambda: "older_processors_must_stop" in old.stderr, "the refusal to be logged")
    project.drain("--name", "new")
    assert [task.status for task in project.queue.list()] == ["Error", "Complete"]
    assert project.starts() == [1, 2]
    assert project.queue.processors() == []


def test_a_program_that_opened_the_queue_earlier_gets_no_lease(project, release):
    project.sql("INSERT INTO queue (model) VALUES ('echo')")
    late = project.spawn(project.write("late.py", LATECOMER), program=release.installation.python)
    wait_until(lambda: late.stdout, "the program to open the queue")
    project.invoke("db", "upgrade")

    project.open_gate()

    assert late.wait() == 1
    assert "older_processors_must_stop" in late.stderr
    assert project.queue.get(1).status == "Pending"


def test_the_database_itself_refuses_the_upgrade_under_a_live_lease(
    project, last_release, monkeypatch
):
    old = last_release.start()
    script = project.report("db", "upgrade", "--sql")["sql"]
    # As if the processor had registered just after this check.
    monkeypatch.setattr(schema, "_refuse_older_processors", lambda *_: None)

    assert_clear_message(project.invoke("db", "upgrade", exit_code=78), "older release")
    with pytest.raises((subprocess.CalledProcessError, project.engine.dialect.dbapi.Error)):
        project.run_script(script)

    project.engine.dispose()
    project.sql("INSERT INTO queue (model) VALUES ('echo')")
    project.wait_for_start(1)
    assert old.stop() == 0
    assert project.report("db", "upgrade") == {"from": "0002", "to": "0003"}


@pytest.mark.sqlite_only
def test_a_lease_file_counts_as_a_live_lease(project, last_release):
    last_release.start("--name", "old").kill()
    project.sql("UPDATE queue_processors SET expires = started")
    lease_file = project.engine.url.database + "-lease-1"
    open(lease_file, "a").close()
    os.utime(lease_file, (time.time() + 3600,) * 2)
    assert_clear_message(project.invoke("db", "upgrade", exit_code=78), '"old"')

    os.utime(lease_file, (0, 0))

    project.invoke("db", "upgrade")
