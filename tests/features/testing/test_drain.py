"""`queued.testing.drain` and the `temporary_queue` fixture."""

import contextlib
import sys

import pytest

from queued import Queue, QueuedError, Snooze, current_task, service
from queued.testing import drain
from tests.support import manual


@pytest.fixture
def queue(database_url):
    with contextlib.closing(Queue(database_url)) as queue:
        yield queue


@pytest.fixture(autouse=True)
def services(no_services_yet):
    service("echo")(lambda payload: payload)

    @service("flaky", backoff="1h")
    def flaky():
        if current_task().number_of_trials < 3:
            raise ValueError("out of paper")


def test_delayed_tasks_run_last_and_earliest_first(queue):
    late, soon, now = (queue.add("echo", delay=delay) for delay in ("2d", "1d", None))

    assert [(task.id, task.status) for task in drain(queue)] == [
        (task_id, "Complete") for task_id in (now, soon, late)
    ]


def test_without_skip_delays_they_stay(queue):
    delayed, flaky = queue.add("echo", delay="1h"), queue.add("flaky")

    (task,) = drain(queue, skip_delays=False, raise_errors=False)

    assert (task.id, task.status, task.final) == (flaky, "Error", False)
    assert queue.get(delayed).status == "Pending"


def test_the_first_error_is_stored_then_raised_and_a_later_drain_goes_on(queue):
    flaky, behind = queue.add("flaky"), queue.add("echo")

    with pytest.raises(ValueError, match="out of paper"):
        drain(queue)

    assert (queue.get(flaky).error_type, queue.get(behind).status) == ("ValueError", "Pending")
    assert [task.number_of_trials for task in drain(queue, raise_errors=False)] == [1, 3]


def test_an_unknown_service_is_raised_with_the_near_match(temporary_queue):
    temporary_queue.add("ecko")

    with pytest.raises(Exception, match='did you mean "echo"'):
        drain(temporary_queue)


def test_a_snooze_is_no_error_and_may_wait_for_a_much_later_task(temporary_queue):
    later = temporary_queue.add("echo", delay="30d")

    @service("poll")
    def poll():
        if not temporary_queue.get(later).final:
            raise Snooze(60)

    temporary_queue.add("poll")

    assert [task.status for task in drain(temporary_queue)] == ["Complete"] * 2


def test_a_snooze_in_cleanup_is_an_error(temporary_queue):
    @service("sleepy")
    class Sleepy:
        def run(self, task):
            pass

        def cleanup(self, task):
            raise Snooze(60)

    task_id = temporary_queue.add("sleepy")

    with pytest.raises(Snooze):
        drain(temporary_queue)
    assert "cleanup cannot snooze" in temporary_queue.history(task_id)[0].error


@pytest.mark.parametrize(("error", "verb"), [(Snooze(60), "snoozes"), (ValueError(), "fails")])
def test_a_task_that_never_ends_ends_the_drain(temporary_queue, error, verb):
    @service("endless", max_executions=0)
    def endless():
        raise error

    temporary_queue.add("endless")

    with pytest.raises(QueuedError, match=f'"endless"\\) still {verb} after 100 starts'):
        drain(temporary_queue, raise_errors=False)


@pytest.mark.any_database
def test_it_obeys_the_configuration_and_waits_out_a_rate_limit_but_not_a_pause(project):
    limited = {"limit": "slow"}
    project.configure(imports=[], limits={"slow": {"rate": "20/s"}}, categories={"api": limited})
    queue = project.queue
    queue.pause("paused")
    paused = queue.add("echo", run_category="paused", delay="1h")
    queue.add_many([{"model": "echo", "run_category": "api"}] * 22)

    assert [task.status for task in drain(queue)] == ["Complete"] * 22
    assert queue.get(paused).status == "Pending"


@pytest.mark.any_database
def test_the_pages_tests_pass_in_a_project_that_has_only_installed_queued(project):
    manual.save_files(project, "testing.md")

    tests = project.spawn("-m", "pytest", "-q", program=sys.executable)

    assert tests.wait() == 0, tests.stdout
    assert "5 passed" in tests.stdout
