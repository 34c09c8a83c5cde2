"""Whatever a service does to its process, only its own trial is affected."""

import pytest

from tests.support.processes import is_alive
from tests.support.waiting import wait_until

pytestmark = pytest.mark.any_database

SERVICES = """
    import ctypes, os, resource, signal, subprocess, sys, time

    from probes import note
    from queued import service

    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    def throw(error):
        raise error

    def segfault():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    def spin():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sum(range(10**15))  # in C, and never lets go of the interpreter

    def scribble():
        for stream in (1, 2):
            os.write(stream, b"\\xff\\x00{" * 100_000 + b"\\n")

    def close_streams():
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            stream.close()

    def fork():
        if child := os.fork():
            os.waitpid(child, 0)

    def start_helper():
        note("helper", helper=subprocess.Popen(["sleep", "600"]).pid)

    ACTS = {
        "behave": lambda: print(end="", flush=True),
        "exit": lambda: os._exit(0),
        "segfault": segfault,
        "kill its group": lambda: os.killpg(0, signal.SIGKILL),
        "close every file": lambda: os.closerange(0, 256),
        "write to the pipe": lambda: (os.write(int(sys.argv[2]), b"stray bytes"), time.sleep(600)),
        "sys.exit": lambda: sys.exit(0),
        "KeyboardInterrupt": lambda: throw(KeyboardInterrupt),
        "unprintable error": lambda: throw(Unprintable),
        "spin": spin,
        "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
        "scribble": scribble,
        "close its streams": close_streams,
        "fork and return twice": fork,
        "read": lambda: [sys.stdin.read(), os.read(0, 100).decode()],
        "start a helper and hang": lambda: (start_helper(), time.sleep(600)),
        "start a helper and exit": lambda: (start_helper(), os._exit(1)),
    }

    # One service for every act, so that it is known to be quick and its tasks share a batch.
    @service("act")
    def act(payload):
        note("start")
        return ACTS[payload.get("act", "behave")]()
"""


@pytest.fixture(scope="module")
def project(module_project):
    module_project.add_services(SERVICES)
    module_project.configure(processor={"workers": 1}, defaults={"backoff": "10m"})
    module_project.start()
    return module_project


def run_among_neighbours(project, act, **options):
    """The task that did `act`, once its neighbours are seen to have run once each, uncharged."""
    neighbours = [{"model": "act", "run_category": act}] * 40
    actor = {"model": "act", "run_category": act, "payload": {"act": act}, **options}
    ids = project.queue.add_many([*neighbours, actor, *neighbours])
    project.processes[0].wait_for_log(id=ids[-1], trial=1)
    project.wait_for(ids[-1], "Complete")

    assert project.starts(category=act) == list(ids)
    assert project.sql(
        "SELECT DISTINCT status, number_of_trials FROM queue "
        "WHERE run_category = :act AND id <> :id",
        act=act,
        id=ids[40],
    ) == [("Complete", 1)]
    return project.queue.get(ids[40])


@pytest.mark.parametrize(
    "act", ["exit", "segfault", "kill its group", "close every file", "write to the pipe"]
)
def test_a_task_that_ends_its_worker_fails_alone(project, act):
    task = run_among_neighbours(project, act)

    assert (task.status, task.error_type, task.number_of_trials) == ("Error", "WorkerDied", 1)
    assert task.run_at is not None


@pytest.mark.parametrize("act", ["sys.exit", "KeyboardInterrupt", "unprintable error"])
def test_a_task_that_raises_something_unusual_fails_alone(project, act):
    task = run_among_neighbours(project, act)

    assert (task.status, task.number_of_trials) == ("Error", 1)


@pytest.mark.parametrize("act", ["spin", "freeze"])
def test_a_task_that_will_not_stop_is_killed_at_its_timeout(project, act):
    task = run_among_neighbours(project, act, timeout=0.3)

    assert (task.status, task.error_type, task.number_of_trials) == ("Error", "Timeout", 1)
    assert not is_alive(project.wait_for_start(task.id)["pid"])


@pytest.mark.parametrize("act", ["scribble", "close its streams", "fork and return twice"])
def test_a_task_that_is_merely_untidy_succeeds_and_disturbs_nobody(project, act):
    task = run_among_neighbours(project, act)

    assert (task.status, task.number_of_trials) == ("Complete", 1)


def test_stdin_is_empty(project):
    assert run_among_neighbours(project, "read").result == ["", ""]


@pytest.mark.parametrize(
    ("act", "timeout", "error_type"),
    [("start a helper and hang", 1, "Timeout"), ("start a helper and exit", 600, "WorkerDied")],
)
def test_what_a_task_started_ends_with_its_worker(project, act, timeout, error_type):
    task = run_among_neighbours(project, act, timeout=timeout)

    [entry] = project.journal("helper", id=task.id)
    assert task.error_type == error_type
    wait_until(lambda: not is_alive(entry["helper"]), "the helper to end")
