"""An older task does not start again once a debounced add has taken its key over."""

import pytest

from queued import Fail, Processor, Queue, current_task, service
from queued.testing import drain


def run_due(queue):
    drain(queue, skip_delays=False, raise_errors=False)


def assert_replaced(queue, task_id, by):
    task = queue.get(task_id)
    assert (task.status, task.run_at) == ("Cancelled", None)
    assert task.error == f"replaced by task {by}, which has taken over its unique_key"


@pytest.fixture
def queue(project):
    project.configure(categories={"held": {"on_error": "hold"}})
    with Queue.from_config(project.config_file) as queue:
        yield queue


@pytest.fixture
def doomed(ran):
    @service("doomed")
    def doomed(payload):
        ran.append(payload["n"])
        if payload["n"] == 1:
            raise Fail("for good")


@pytest.mark.parametrize("category", ["default", "product:7", "held"])
@pytest.mark.parametrize("model", ["flaky", "snoozing"])
def test_a_task_that_waits_to_start_again(queue, add, ran, model, category):
    older = add(1, model=model, run_category=category)
    run_due(queue)
    behind = queue.add("index", {"n": 0}, run_category=category)
    newer = add(2, "1h", model=model, run_category=category)

    run_due(queue)

    assert_replaced(queue, older, newer)
    assert queue.get(behind).status == "Complete"
    assert len(queue.history(older)) == (model == "flaky")


@pytest.mark.parametrize("category", ["product:7", "held"])
@pytest.mark.parametrize("model", ["flaky", "snoozing"])
def test_a_task_that_was_running(queue, add, model, category):
    older = add(1, model=model, run_category=category)
    with Processor(queue) as processor, Processor(queue, "peer") as peer:
        running = processor.get_task()
        newer = add(2, model=model, run_category=category)
        assert peer.get_task() is None
        assert processor.execute(running).status == "Cancelled"
        assert processor.get_task().id == newer

    assert_replaced(queue, older, newer)


def test_a_running_task_that_succeeds_is_complete(queue, add, ran):
    older = add(1)
    with Processor(queue) as processor, Processor(queue, "peer") as peer:
        running = processor.get_task()
        add(2)
        assert peer.get_task() is None
        processor.execute(running)
    drain(queue)

    assert (queue.get(older).status, ran) == ("Complete", [1, 2])


def test_a_task_that_is_handed_back(queue, add, ran):
    older = add(1)
    with Processor(queue) as processor, Processor(queue, "peer") as peer:
        assert processor.get_task()
        newer = add(2)
        assert peer.get_task() is None
    drain(queue)

    assert_replaced(queue, older, newer)
    assert ran == [2]


def test_a_task_whose_worker_is_killed(project, queue):
    project.add_services("""
        import os, pathlib, signal, time
        from queued import service

        @service("dying", backoff=0)
        def dying(payload):
            while payload["n"] == 1:
                if pathlib.Path("die").exists():
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(0.01)
    """)
    options = {"unique_key": "k", "debounce": 0}
    older = queue.add("dying", {"n": 1}, **options)
    project.configure(processor={"workers": 2})
    daemon = project.start()
    project.wait_for(older, "Processing")
    newer = queue.add("dying", {"n": 2}, run_category="other", **options)
    project.wait_for(newer, "Complete")
    project.write("die", "")

    project.wait_for(older, "Cancelled")
    daemon.close()
    assert queue.get(older).number_of_trials == 1


@pytest.mark.parametrize("replay", ["retry", "sql"])
def test_a_final_error_is_cancelled_in_place_of_its_replay(
    project, queue, add, ran, doomed, replay
):
    older = add(1, model="doomed")
    run_due(queue)
    add(2, model="doomed")
    run_due(queue)
    assert queue.get(older).status == "Error"

    if replay == "retry":
        assert queue.retry(older, dry_run=True).replaced == [older]
        assert queue.get(older).status == "Error"
        changes = queue.retry(status="Error")
        assert (changes.ids, changes.replaced) == ([], [older])
    else:
        project.sql("UPDATE queue SET status = 'Pending' WHERE status = 'Error'")
    run_due(queue)

    assert (queue.get(older).status, ran) == ("Cancelled", [1, 2])


@pytest.mark.parametrize("fails_first", [True, False])
def test_a_final_error_does_not_hold_back_its_replacement(queue, add, ran, doomed, fails_first):
    add(1, model="doomed", run_category="held")
    with Processor(queue) as processor, Processor(queue, "peer") as peer:
        running = processor.get_task()
        if fails_first:
            processor.execute(running)
        add(2, "1h", model="doomed", run_category="held")
        assert peer.get_task() is None
        if not fails_first:
            assert processor.execute(running).status == "Error"
    drain(queue)

    assert ran == [1, 2]


@pytest.mark.parametrize("state", ["asleep", "signalled"])
def test_a_suspended_workflow_goes_on(queue, add, ran, state):
    @service("workflow")
    def workflow(payload):
        if payload["n"] == 1:
            current_task().wait_for(state, timeout="1h")
        ran.append(payload["n"])

    older = add(1, model="workflow")
    run_due(queue)
    if state == "signalled":
        queue.signal(state)
        with Processor(queue, categories=["other"]) as processor:
            assert processor.get_task() is None
    add(2, "2h", model="workflow")
    with Processor(queue, categories=["other"]) as processor:
        assert processor.get_task() is None
    queue.signal(state)
    drain(queue)

    assert (queue.get(older).status, ran) == ("Complete", [1, 2])


def test_another_models_add_replaces_nothing(queue, add, ran):
    add(1, model="flaky")
    run_due(queue)
    add(2)
    drain(queue)

    assert ran == [1, 2, 1]
