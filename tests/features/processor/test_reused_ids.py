"""Once a process has ended, its id may go to another. Neither is killed for the other's sake."""

import os
import subprocess

import psutil
import pytest

from queued.worker.guard import kill_worker, mark_worker
from tests.support.processes import Process, is_alive
from tests.support.waiting import wait_until

DETACH_FOR_EACH_LINE = "while read line; do (setsid sleep 600 >/dev/null & echo $!); done"


def detach(worker):
    worker.stdin.write(b"\n")
    program = psutil.Process(int(worker.stdout.readline()))
    wait_until(lambda: os.getsid(program.pid) == program.pid)
    wait_until(lambda: not psutil.Process(worker.pid).children())
    return program


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux can do this")
def test_a_kill_spares_what_an_earlier_worker_with_the_same_id_has_detached():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    # One process, marked twice, stands for both workers.
    with subprocess.Popen(DETACH_FOR_EACH_LINE, shell=True, start_new_session=True, **pipes) as one:
        mark_worker(one.pid)
        earlier = detach(one)
        mark = mark_worker(one.pid)
        later = detach(one)

        kill_worker(one.pid, mark)

    wait_until(lambda: not is_alive(later.pid))
    assert is_alive(earlier.pid)
    earlier.kill()


def test_cleaning_up_after_a_test_sends_nothing_to_an_id_that_has_ended(tmp_path, monkeypatch):
    parent = Process(["sh", "-c", "sleep 600; true"], tmp_path / "parent")
    [child] = wait_until(parent.descendants)
    child.kill()
    parent.wait()
    assert not child.is_running()
    signalled = []
    monkeypatch.setattr(os, "kill", lambda pid, _: signalled.append(pid))

    parent.close()

    assert signalled == []
