"""One processor per database and name."""

import os

import pytest

from tests.support.assertions import assert_clear_message
from tests.support.waiting import wait_until

pytestmark = pytest.mark.any_database

ALREADY_RUNNING = "Command is already running."


@pytest.fixture(scope="module")
def held(module_project):
    """A project whose default lock is held."""
    module_project.start()
    return module_project


def test_a_second_processor_says_so_and_exits_0(held):
    done = held.run("processor", "--action=run-queues")

    assert (done.stdout + done.stderr).strip() == ALREADY_RUNNING
    assert held.processes[0].running


@pytest.mark.parametrize(
    "args",
    [
        ["processor", "--name", "with/odd name"],
        ["processor", "--category", "mail"],
        ["--database-url", "sqlite:///other.db", "processor"],
    ],
    ids=["name", "category", "database"],
)
def test_another_name_filter_or_database_has_its_own_lock(held, args):
    done = held.run(*args, "--stop-when-empty")

    assert "processor started" in done.stderr


def test_wait_for_lock_stands_by_until_the_holder_is_gone(project, queue):
    holder = project.start()
    standby = project.spawn("processor", "--wait-for-lock")
    wait_until(lambda: standby.stderr, "the standby to say that it waits")
    holder.wait_for_log("task complete", id=queue.add("echo"))
    assert standby.running
    assert not standby.logs("processor started")

    holder.kill()

    standby.wait_for_log("task complete", id=queue.add("echo"))


def test_an_unwritable_lock_file_is_an_error_not_a_running_processor(project):
    project.drain()
    locks = list((project.path / ".queued").rglob("*.lock"))
    assert locks
    for lock in locks:
        if os.geteuid() == 0:  # no file mode stops root
            lock.unlink()
            lock.mkdir()
        else:
            lock.chmod(0o444)

    done = project.run("processor", "--stop-when-empty", exit_code=78)

    assert_clear_message(done, ".queued")
    assert ALREADY_RUNNING not in done.stdout + done.stderr


def test_a_state_dir_that_cannot_be_made_is_named(project):
    project.write("a-file", "")
    project.configure(state_dir="a-file/state")

    assert_clear_message(project.run("processor", exit_code=78), "a-file")
