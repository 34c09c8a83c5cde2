"""A service that is another program."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from queued import testing
from queued.model.values import MAX_ERROR_LENGTH, MAX_JSON_BYTES
from queued.services.command import Command, CommandFailed
from queued.services.command_stopper import CommandStopper, command_stopper
from tests.support.processes import is_alive
from tests.support.waiting import wait_until


@pytest.fixture
def shell(tmp_path):
    def run(script, payload=None, **columns):
        return testing.run(Command(["sh", "-c", script], str(tmp_path)), payload, **columns).result

    return run


def test_a_large_payload_goes_through_unchanged(shell):
    payload = {"text": "$(false) 'é' \0 \ud800 \n" * 50_000}

    assert shell("cat", payload) == payload


def test_a_command_need_not_read_its_payload(shell):
    assert shell("exec 0<&-; echo done", {"text": "x" * 1_000_000}) == "done"


@pytest.mark.parametrize(
    ("printed", "result"),
    [
        (r"", None),
        (r"42\n", 42),
        (r"false", False),
        (r"007\r\n", "007"),
        (r"two\nlines\n", "two\nlines"),
        (r'\357\273\277{"bom": 1}', {"bom": 1}),
        (r"caf\351", r"caf\xe9"),
    ],
)
def test_stdout_is_the_result_as_json_or_else_as_text(shell, printed, result):
    assert shell(f"printf '{printed}'") == result


def test_it_runs_in_the_configurations_folder_and_is_told_its_task(shell, tmp_path):
    script = 'echo "$QUEUED_TASK_ID $QUEUED_TRIAL $QUEUED_MODEL $QUEUED_CATEGORY $(pwd -P)"'

    said = shell(script, id=7, number_of_trials=2, model="sync", run_category="order:7")

    assert said == f"7 2 sync order:7 {tmp_path.resolve()}"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo partial; echo out of paper >&2; exit 3", "exited with 3: out of paper$"),
        ("echo Fatal error; exit 255", "exited with 255: Fatal error$"),
        ("exit 1", "exited with 1$"),
        ("kill -9 $$", "killed by signal 9"),
    ],
)
def test_a_failure_tells_how_it_ended_and_what_it_said(shell, script, message):
    with pytest.raises(CommandFailed, match=message):
        shell(script)


def test_a_missing_program_is_named_without_its_arguments(tmp_path):
    with pytest.raises(CommandFailed, match="cannot start the command absent: No such") as failure:
        testing.run(Command(["absent", "--password=hunter2"], str(tmp_path)))

    assert "hunter2" not in str(failure.value)


def test_output_is_bounded(shell):
    flood = f"head -c {2 * MAX_JSON_BYTES} /dev/zero | tr '\\0' x"

    assert shell(flood) is None
    with pytest.raises(CommandFailed, match=r"xxxlast words$") as failure:
        shell(f"{flood} >&2; echo last words >&2; exit 1")
    assert len(str(failure.value)) < MAX_ERROR_LENGTH


def test_a_program_left_running_does_not_hold_the_task_up(shell):
    left = shell("sleep 300 & echo $!")

    assert is_alive(left)
    os.kill(left, signal.SIGKILL)


def stoppable(shell, stopper, script):
    command_stopper.set(stopper)
    return shell(script)


def test_another_thread_kills_one_command_with_all_that_it_started(shell, tmp_path):
    script = """
        (sleep 300 & echo $! >> pids)
        (setsid sleep 300 & echo $! >> pids)
        env -i sleep 300 & echo $! >> pids
        touch started; wait
    """
    stopper = CommandStopper()
    with ThreadPoolExecutor() as threads:
        waiting = "until [ -e go ]; do sleep 0.05; done; echo alive"
        neighbour = threads.submit(stoppable, shell, CommandStopper(), waiting)
        stopped = threads.submit(stoppable, shell, stopper, script)
        wait_until((tmp_path / "started").exists, "the command to start")

        stopper.stop()

        (tmp_path / "go").touch()
        assert "killed by signal 9" in str(stopped.exception())
        assert neighbour.result() == "alive"
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert len(pids) == 3
    wait_until(lambda: not any(map(is_alive, pids)), "what the command started to end")


def test_a_command_that_was_stopped_first_does_not_start(shell, tmp_path):
    stopper = CommandStopper()
    stopper.stop()

    with ThreadPoolExecutor() as threads:
        error = threads.submit(stoppable, shell, stopper, "touch started").exception()

    assert "stopped before it started" in str(error)
    assert not (tmp_path / "started").exists()


@pytest.mark.any_database
def test_the_processor_retries_a_command_and_kills_it_at_its_timeout(project, queue):
    script = project.write(
        "job", '#!/bin/sh\n[ "$QUEUED_TRIAL" = 2 ] && exec cat\nsleep 300 & echo $! > pid\nwait\n'
    )
    script.chmod(0o755)
    project.configure(
        services={
            "job": {"command": ["./job"], "timeout": 1, "backoff": 0},
            "literal": {
                "command": [sys.executable, "-c", "import sys; print(sys.argv[1])", "$0 *"]
            },
        }
    )
    job, literal = queue.add("job", {"n": 1}), queue.add("literal")

    project.drain()

    task = queue.get(job)
    assert (task.result, task.number_of_trials) == ({"n": 1}, 2)
    assert queue.get(literal).result == "$0 *"
    sleeper = int((project.path / "pid").read_text())
    wait_until(lambda: not is_alive(sleeper), "the command's child to end")
