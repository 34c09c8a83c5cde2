import os
import re
import signal

import pytest

from tests.support.programs import require_program
from tests.support.waiting import wait_until

pytestmark = pytest.mark.any_database

SUPERVISORD = """
    [supervisord]
    nodaemon=true
    childlogdir=%(here)s

    [include]
    files=queued.conf
"""


def test_the_program_stands_by_restarts_and_stops_gently(project, queue, deployed):
    project.write("queued.conf", deployed("supervisor.conf"))
    settings = project.write("supervisord.conf", SUPERVISORD)
    log = project.path / "queued.log"
    by_hand = project.start()
    supervisord = project.spawn("-c", settings, program=require_program("supervisord"))

    def spawned():
        return [int(pid) for pid in re.findall(r"'queued' with pid (\d+)", supervisord.stdout)]

    wait_until(lambda: log.exists() and log.read_text(), "the program to stand by")
    by_hand.stop()
    project.wait_for(queue.add("echo"), "Complete")
    [first] = spawned()

    supervisord.descendants()
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: len(spawned()) == 2, "a restart")
    running = queue.add("block")
    project.wait_for_start(running)

    supervisord.signal(signal.SIGTERM)
    wait_until(lambda: "waiting for queued to die" in supervisord.stdout, "the stop to begin")
    project.open_gate()

    assert supervisord.wait() == 0
    assert "stopped: queued (exit status 0)" in supervisord.stdout
    assert project.wait_for(running, "Complete").number_of_trials == 1
