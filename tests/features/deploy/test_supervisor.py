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


def test_an_import_that_fails_at_first_is_tried_until_it_works(project, queue, deployed):
    """Four failed starts are where supervisor gives up by default."""
    project.add_services("""
        import os

        if not os.path.exists("server.open"):
            raise ConnectionRefusedError("the server is not up yet")
    """)
    project.write("queued.conf", deployed("supervisor.conf"))
    settings = project.write("supervisord.conf", SUPERVISORD)
    task_id = queue.add("echo")

    supervisord = project.spawn("-c", settings, program=require_program("supervisord"))

    for count in 2, 4:
        wait_until(lambda n=count: supervisord.stdout.count("exit status 78") >= n, "failed starts")
    project.open_gate("server")
    project.wait_for(task_id, "Complete")
    assert "FATAL" not in supervisord.stdout
