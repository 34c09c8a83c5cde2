"""A SQLite file that cannot be written for a while."""

import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from queued.domain.rules import Rules
from queued.errors import DatabaseError
from queued.store.backends.base import TransactionOptions
from queued.store.database import DedicatedConnection
from queued.store.processors import leases
from tests.faults.hosts import SHORT_LEASE, assert_quiet, start, wait_for_end, write_lock

pytestmark = pytest.mark.sqlite_only


def test_a_file_locked_past_the_lease_costs_no_outcome_no_add_and_no_trial(project, queue):
    finished, behind = queue.add("block"), queue.add("echo")
    running = queue.add("gated", run_category="other")
    processor = start(project, "steady", lease=SHORT_LEASE)
    project.wait_for_start(finished)
    project.wait_for_start(running)

    with ThreadPoolExecutor() as producer, write_lock(project):
        adding = producer.submit(queue.add, "echo")
        project.open_gate()
        assert "locked" in str(processor.wait_for_log("database unavailable"))
        # That is logged only after more than two leases.
        assert [each.alive for each in queue.processors()] == [True]
        assert not adding.done()
    project.open_gate("trial-1")

    project.wait_for(adding.result(), "Complete")
    assert project.starts(category="default") == [finished, behind, adding.result()]
    assert project.wait_for(running, "Complete").result == 1
    assert_quiet(processor)
    assert processor.stop() == 0
    assert not list(project.path.parent.glob("*-lease-*"))


def test_a_lease_that_was_extended_is_not_taken_over_until_that_ends(queue):
    database = queue._database
    info = leases.ProcessorInfo("token", "waiting", "here", 1, 1, [])
    number = database.write(lambda session: leases.register(session, info, Rules(), -1))

    def take_over(session):
        return leases.remove(session, database.backend, number, "", only_if_expired=True)

    assert database.backend.extend_lease(number, 3600)
    assert database.write(take_over) is None
    assert database.backend.extend_lease(number, -1)
    assert database.write(take_over) == []


def test_timeouts_and_signals_work_while_the_file_is_locked(project, queue):
    project.configure(processor={"shutdown_timeout": "100ms"})
    processor = start(project, "steady")
    worker = project.wait_for_start(queue.add("block", timeout=1))["pid"]

    with write_lock(project):
        wait_for_end(worker)
        assert processor.stop() == 0


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux can limit another process's files")
def test_a_full_disk_costs_no_outcome(project, queue):
    running, behind = queue.add("gated"), queue.add("echo")
    processor = start(project, "steady")
    project.wait_for_start(running)
    limit = psutil.Process(processor.pid).rlimit

    # Every commit appends to the write-ahead log, which now cannot grow.
    before = limit(psutil.RLIMIT_FSIZE)
    log_size = os.path.getsize(project.database_url.removeprefix("sqlite:///") + "-wal")
    limit(psutil.RLIMIT_FSIZE, (log_size, before[1]))
    project.open_gate("trial-1")
    assert "disk" in str(processor.wait_for_log("database unavailable"))
    assert queue.get(running).status == "Processing"
    limit(psutil.RLIMIT_FSIZE, before)

    project.wait_for(behind, "Complete")
    assert project.starts() == [running, behind]
    processor.wait_for_log("database is back")
    assert_quiet(processor)


@pytest.mark.parametrize("user", ["processor", "client"])
def test_a_failed_statement_leaves_no_lock_or_file_to_the_garbage_collector(project, queue, user):
    queue.add("echo")
    database = queue._database
    files, errors = [], []

    for _ in range(5):
        begin = (
            DedicatedConnection(database).transaction
            if user == "processor"
            else database.transaction
        )
        arguments = [TransactionOptions(lock_wait=1)] if user == "processor" else []
        with pytest.raises(DatabaseError, match="NOT NULL") as error, begin(*arguments) as session:
            session.script("UPDATE queue SET status = NULL")
        errors.append(error)
        with write_lock(project):
            files.append(psutil.Process().num_fds())

    assert files[-1] <= files[1]
