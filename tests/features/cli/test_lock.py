import os
import pty
import signal
import sys

import pytest

from tests.support.assertions import assert_clear_message
from tests.support.processes import is_alive
from tests.support.project import QUEUE
from tests.support.waiting import wait_until

pytestmark = pytest.mark.any_database

JOB = """
    import os, signal, time

    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: os.write(1, f"signal {number}\\n".encode()))
    print(os.getpid(), flush=True)
    while not os.path.exists("gate.open"):
        time.sleep(0.01)
"""


@pytest.fixture
def holder(project):
    project.write("job.py", JOB)
    process = project.spawn("lock", "feeds/eu", "--", sys.executable, "job.py")
    wait_until(lambda: "\n" in process.stdout, "the job to start")
    return process


def test_streams_arguments_and_the_exit_code_pass_through(project):
    script = 'cat; echo "$0"; exit 3'

    done = project.run("lock", "a", "--", "sh", "-c", script, "--quiet", input="in ", exit_code=3)

    assert (done.stdout, done.stderr) == ("in --quiet\n", "")


def test_a_second_run_does_nothing_but_another_name_runs(project, holder):
    again = project.invoke("lock", "feeds/eu", "--", "touch", "ran")
    quiet = project.invoke("lock", "feeds/eu", "--quiet", "--", "touch", "ran")
    project.run("lock", "feeds/us", "--", "touch", "other")

    assert (again.stdout, quiet.output) == ("Command is already running.\n", "")
    assert not (project.path / "ran").exists()
    assert (project.path / "other").exists()


def test_signals_reach_the_command_and_its_death_is_reported(holder):
    for number in (signal.SIGINT, signal.SIGHUP):
        holder.signal(number)
        wait_until(lambda: f"signal {number}" in holder.stdout)  # noqa: B023

    assert holder.stop() == 128 + signal.SIGTERM


def test_ctrl_c_reaches_the_command_once(project):
    project.write("job.py", JOB)
    ours, theirs = pty.openpty()
    # The terminal becomes a session's own when its leader opens it.
    script = f'exec "$0" "$@" < {os.ttyname(theirs)}'
    job = ("lock", "a", "--", sys.executable, "job.py")
    process = project.spawn("-c", script, QUEUE, *job, program="sh")
    wait_until(lambda: process.stdout)

    os.write(ours, b"\x03")
    wait_until(lambda: "signal 2" in process.stdout)
    process.signal(signal.SIGHUP)
    wait_until(lambda: "signal 1" in process.stdout)

    assert process.stdout.count("signal 2") == 1
    process.close()
    os.close(ours)
    os.close(theirs)


def test_the_lock_lasts_as_long_as_the_command_even_if_queue_is_killed(project, holder):
    job = int(holder.stdout)
    holder.kill()
    assert "already running" in project.invoke("lock", "feeds/eu", "--", "true").stdout
    waiting = project.spawn("lock", "feeds/eu", "--wait-for-lock", "--", "cat", "gate.open")

    project.open_gate()

    assert (waiting.wait(), waiting.stdout) == (0, "")
    wait_until(lambda: not is_alive(job))


def test_what_the_command_leaves_behind_does_not_keep_the_lock(project):
    project.run("lock", "a", "--", "sh", "-c", "sleep 60 >/dev/null 2>&1 & echo $! > pid")
    try:
        assert project.run("lock", "a", "--", "echo", "ran").stdout == "ran\n"
    finally:
        os.kill(int((project.path / "pid").read_text()), signal.SIGKILL)


def test_a_missing_command_exits_127(project):
    assert_clear_message(project.run("lock", "a", "--", "absent", exit_code=127), "absent", "PATH")


def test_an_unusable_lock_file_is_an_error_not_a_running_command(project):
    (project.path / ".queued" / "job-a.lock").mkdir(parents=True)

    assert_clear_message(project.invoke("lock", "a", "--", "true", exit_code=1), "job-a.lock")
