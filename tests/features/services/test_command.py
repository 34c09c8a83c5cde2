"""A service that is another program."""

import json
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from queued import Fail, Snooze, TaskFailed, testing
from queued.config import load_config
from queued.domain.task import PUBLIC_COLUMNS
from queued.errors import ConfigError
from queued.payloads.values import MAX_ERROR_LENGTH, MAX_JSON_BYTES
from queued.services.commands.folder import delete_abandoned_folders, private_folder
from queued.services.commands.lines import CommandFailed
from queued.services.commands.output import CommandOutput
from queued.services.commands.program import Command, command_starter
from queued.worker.shared import CommandStopper
from tests.support.manual import blocks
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

    with pytest.raises(TaskFailed, match="stdout is larger than the limit of 8 MiB"):
        shell(flood)
    with pytest.raises(CommandFailed, match=r"xxxlast words$") as failure:
        shell(f"{flood} >&2; echo last words >&2; exit 1")
    assert len(str(failure.value)) < MAX_ERROR_LENGTH


def test_a_program_left_running_does_not_hold_the_task_up(shell):
    left = shell("sleep 300 & echo $!")

    assert is_alive(left)
    os.kill(left, signal.SIGKILL)


def stoppable(shell, stopper, script):
    command_starter.set(stopper.start)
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


# QUEUED_STEP, QUEUED_TASK and QUEUED_OUTPUT

CHILD = b'{"add_child": {"model": "a", "payload": {"name": "caf\xc3\xa9"}}}'
PROGRESS = b'{"progress": {"done": 3}}'
TREE = """
    say() { echo "$1" >> "$QUEUED_OUTPUT"; }
    echo "$QUEUED_MODEL $QUEUED_STEP" >> steps
    case "$QUEUED_MODEL $QUEUED_STEP" in
    "parent run")
        say '{"update_meta": {"key": "folder", "value": "feed"}}'
        say '{"add_child": {"model": "child", "payload": {"good": 1}}}'
        say '{"add_child": {"model": "child"}}'
        [ "$QUEUED_TRIAL" = 2 ];;
    "child run")
        grep -q good || { say '{"fail": "broken"}'; exit; }
        say '{"update_meta": {"key": "rows", "value": 12, "root": true}}'
        cat "$QUEUED_TASK";;
    "parent child_tasks_completed") cat "$QUEUED_TASK";;
    "parent cleanup") cp "$QUEUED_TASK" cleaned.json;;
    esac
"""
WAITS = """
    echo '{"update_meta": {"key": "seen", "value": 1}}' >> "$QUEUED_OUTPUT"
    echo '{"progress": {"done": 3, "total": 10}}' >> "$QUEUED_OUTPUT"
    echo $$ $PPID > pids
    exec sleep 300 <&- >&- 2>&-
"""


@pytest.fixture
def writing(tmp_path):
    """Runs a command that appends these bytes to its output file."""

    def run(content, then="true", steps=(), **columns):
        (tmp_path / "lines").write_bytes(content)
        script = f'cat lines >> "$QUEUED_OUTPUT"; {then}'
        return testing.run(Command(["sh", "-c", script], str(tmp_path), steps), **columns)

    return run


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_the_manuals_lines_have_the_effect_of_the_python_calls(writing):
    *calls, snooze, fail = blocks("commands.md", language="json")[0].text.encode().splitlines(True)

    run = writing(b"".join(calls))

    assert run.children == [
        {"model": "import.file", "payload": {"path": "a.xml"}, "max_executions": 10}
    ]
    assert (run.meta_data, run.progress) == ({"rows": 12}, [(3, 10)])
    assert run.messages == [("order.shipped", {"order": 7})]
    with pytest.raises(Snooze) as snoozed:
        writing(snooze + fail, "exit 75")
    assert snoozed.value.seconds == 600
    with pytest.raises(Fail, match=r"^nothing to refund$"):
        writing(fail + snooze + b"junk", "exit 1")


@pytest.mark.parametrize(
    "content",
    [
        CHILD + b"\n" + PROGRESS,
        b"\xef\xbb\xbf" + CHILD + b"\r\n\xef\xbb\xbf" + PROGRESS + b"\r\n",
        b"\xef\xbb\xbf\n\n  " + CHILD + b" \n\t\r\n" + PROGRESS + b"\n\n",
    ],
)
def test_output_as_programs_write_it_reads_the_same(writing, content):
    run = writing(content)

    assert run.children == [{"model": "a", "payload": {"name": "café"}}]
    assert run.progress == [(3, None)]


def test_the_manuals_lines_give_a_result_or_an_error_apart_from_stdout(writing):
    lines = blocks("commands.md", language="json")[1].text.encode().splitlines(True)
    expect, result, _, error = lines

    assert writing(expect + result, "echo log").result == {"total": 5}
    with pytest.raises(CommandFailed, match=r"exited without its result: out\nerr$"):
        writing(expect, "echo out; echo err >&2")
    with pytest.raises(CommandFailed, match="exited with 3"):
        writing(result, "exit 3")
    with pytest.raises(CommandFailed, match=r"(?s)^no answer\n.*starting$") as raised:
        writing(result + error, "echo starting")
    assert raised.typename == "CarrierDown"


def test_a_line_may_arrive_in_pieces(writing):
    rest = r"""sleep 0.3; printf '\251"}}}' >> "$QUEUED_OUTPUT" """

    assert writing(CHILD[:-5], rest).children[0]["payload"] == {"name": "café"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{", "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        (b'{"fail": "caf\xe9"}', "not UTF-8"),
        (b"[1]", "an object with one key"),
        (b'{"snooze": 1, "fail": "x"}', "an object with one key"),
        (b'{"addChild": {}}', 'did you mean "add_child"'),
        (b'{"add_child": "a"}', "add_child takes an object"),
        (b'{"add_child": {}}', 'needs the key "model"'),
        (b'{"add_child": {"model": "a", "unique_key": "k"}}', 'has no key "unique_key"'),
        (b'{"add_child": {"model": "a", "payload": [1]}}', "payload must be a JSON object"),
        (b'{"add_child": {"model": "a", "run_at": "2031-01-31 10:00"}}', "has no time zone"),
        (b'{"update_meta": {"key": "k", "value": 1, "root": "no"}}', "root must be true or false"),
        (b'{"progress": {"done": NaN}}', "finite numbers"),
        (b'{"publish": {"routing_key": 7, "body": 1}}', "routing_key must be text"),
        (b'{"snooze": 1, "limit": 7}', "limit must be true or false"),
        (b'{"snooze": "soon"}', "not a duration"),
        (b'{"fail": null}', "the reason as text"),
        (b'{"add_child": {"model": "a", "payload": {"n": 1, "n": 2}}}', '"n" is given twice'),
        (b'{"error": {"type": "Down"}}', 'needs the key "message"'),
        (b'{"error": {"type": "", "message": "m"}}', "type must be text"),
        (b'{"error": {"message": 7}}', "must be text"),
        (b'{"expect_result": 1}', "takes true or false"),
        (b'{"unstorable_result": null}', "the cause as text"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_an_invalid_line_fails_the_trial_with_its_number_and_cause(writing, line, cause):
    with pytest.raises(CommandFailed, match=f"^line 3 of QUEUED_OUTPUT is not valid: .*{cause}"):
        writing(b'{"snooze": 1}\n\n' + line + b"\n" + PROGRESS)


def test_a_crash_in_the_middle_of_a_line_is_reported_too(writing):
    with pytest.raises(CommandFailed, match=r"(?s)line 1 .* exited with 3: out of memory"):
        writing(CHILD[:20], "echo out of memory >&2; exit 3")


def test_an_endless_line_is_refused(writing):
    with pytest.raises(CommandFailed, match="longer than the limit of 32 MiB"):
        writing(b"", 'head -c 40000000 /dev/zero >> "$QUEUED_OUTPUT"')


def test_lines_that_were_read_cannot_be_overwritten(tmp_path):
    file = tmp_path / "output"
    file.write_bytes(b"\n\n")
    output = CommandOutput(file, task=None)
    output.read_new_lines()

    file.write_bytes(PROGRESS)
    output.read_new_lines(command_ended=True)

    assert "were overwritten; append" in output.problem


def test_cleanup_cannot_add_children(writing):
    with pytest.raises(CommandFailed, match=r"line 1 .* cleanup cannot add children"):
        writing(CHILD, steps=["cleanup"], step="cleanup")


def test_the_files_are_private_and_are_deleted(shell, temporary):
    listed = shell('ls -ld "${QUEUED_TASK%/*}" "$QUEUED_TASK" "$QUEUED_OUTPUT"').splitlines()

    assert sorted(line[:10] for line in listed) == ["-rw-------", "-rw-------", "drwx------"]
    assert all(str(temporary) in line for line in listed)
    assert not list(temporary.iterdir())


def test_only_abandoned_folders_are_deleted(temporary):
    (temporary / "queued-command-1-left").mkdir()
    (temporary / "another").mkdir()

    with private_folder() as in_use:
        delete_abandoned_folders()

        assert set(temporary.iterdir()) == {in_use, temporary / "another"}


def test_a_missing_temporary_folder_is_named_with_the_remedy(shell, temporary):
    temporary.rmdir()

    with pytest.raises(CommandFailed, match=r"cannot create the files .* set TMPDIR"):
        shell("true")


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("service", "message"),
    [
        ({"command": ["true"], "steps": ["childTasksCompleted"]}, "child_tasks_completed"),
        ({"target": "probes:echo", "steps": ["cleanup"]}, "steps is for a command"),
    ],
)
def test_wrong_steps_are_refused(project, service, message):
    project.configure(services={"job": service})

    with pytest.raises(ConfigError, match=message):
        load_config(project.config_file)


@pytest.mark.parametrize("where", ["worker", "shared worker", "this process"])
def test_commands_make_a_tree(project, where):
    command = ["sh", "-c", TREE]
    steps = ["child_tasks_completed", "cleanup"]
    project.configure(
        imports=[],
        defaults={"backoff": 0, "shared": where == "shared worker"},
        services={"parent": {"command": command, "steps": steps}, "child": {"command": command}},
    )
    queue = project.queue
    parent = queue.add("parent", {"n": 1}, unique_key="feed")

    if where == "this process":
        testing.drain(queue, raise_errors=False)
    else:
        project.drain()

    assert (project.path / "steps").read_text().splitlines() == [
        *["parent run"] * 2,
        *["child run"] * 2,
        "parent child_tasks_completed",
        "parent cleanup",
    ]
    seen = queue.get(parent).result
    assert list(seen) == [*PUBLIC_COLUMNS, "child_counts"]
    assert seen["meta_data"] == {"folder": "feed", "rows": 12}
    assert (seen["payload"], seen["unique_key"], seen["child_failed"]) == ({"n": 1}, "feed", True)
    assert seen["created"] == queue.get(parent).created.isoformat()
    assert {s: n for s, n in seen["child_counts"].items() if n} == {"Complete": 1, "Error": 1}
    good, broken = sorted(queue.list(model="child"), key=lambda child: child.id)
    assert (good.result["meta_data"], good.result["parent_id"]) == ({"folder": "feed"}, parent)
    assert (broken.error_type, broken.error, broken.number_of_trials) == ("Fail", "broken", 1)
    assert json.loads((project.path / "cleaned.json").read_text())["status"] == "Complete"


@pytest.mark.any_database
@pytest.mark.parametrize("ending", ["timeout", "cancel", "worker killed", "processor killed"])
@pytest.mark.parametrize("shared", [False, True])
def test_progress_shows_and_the_files_go_however_it_is_stopped(project, temporary, ending, shared):
    project.configure(defaults={"shared": shared})
    project.configure(services={"job": {"command": ["sh", "-c", WAITS], "max_executions": 1}})
    queue = project.queue
    job = queue.add("job", timeout=3 if ending == "timeout" else None)
    processor = project.start(env={"TMPDIR": str(temporary)})

    wait_until(lambda: project.report("show", job)["progress"], "progress")
    pids = project.path / "pids"
    command, worker = map(int, wait_until(lambda: pids.exists() and pids.read_text()).split())
    assert ending == "timeout" or list(temporary.glob("queued-*"))
    if ending == "cancel":
        queue.cancel([job])
    elif ending != "timeout":
        os.kill(worker if ending == "worker killed" else processor.popen.pid, signal.SIGKILL)

    # Another worker that is killed as it loads may leave the file with which Python tries TMPDIR.
    wait_until(lambda: not list(temporary.glob("queued-*")), "the files to be deleted")
    wait_until(lambda: not is_alive(command), "the command to end")
    assert queue.get(job).meta_data == {"seen": 1}


@pytest.mark.any_database
@pytest.mark.parametrize("ending", ["timeout", "cancel", "worker killed", "shutdown", "crash"])
@pytest.mark.parametrize("shared", [False, True])
def test_what_a_command_printed_is_in_the_log_and_the_error(project, ending, shared):
    script = """
        yes | head -c 20000000; echo to stdout; echo to stderr >&2
        echo $$ $PPID > pids
        while sleep 0.05; do echo '{"progress": {"done": 1}}' >> "$QUEUED_OUTPUT"; done
    """
    project.configure(defaults={"shared": shared}, processor={"shutdown_timeout": 0.1})
    project.configure(services={"job": {"command": ["sh", "-c", script], "max_executions": 1}})
    queue = project.queue
    job = queue.add("job", timeout=3 if ending == "timeout" else None)
    processor = project.start()

    wait_until(lambda: project.report("show", job)["progress"], "progress")
    command, worker = map(int, (project.path / "pids").read_text().split())
    if ending == "cancel":
        queue.cancel([job])
    elif ending == "shutdown":
        processor.popen.terminate()
    elif ending != "timeout":
        os.kill(worker if ending == "worker killed" else command, signal.SIGKILL)

    error = wait_until(lambda: queue.get(job).error, "the error")
    assert "to stderr" in error
    assert "to stdout" in error or ending == "crash"
    assert len(error) < MAX_ERROR_LENGTH
    lines = processor.logs(id=job, level="warning")
    logged = "".join(line.get(key, "") for line in lines for key in ("stdout", "stderr", "output"))
    assert (logged.count("to stdout"), logged.count("to stderr")) == (1, 1)


@pytest.mark.any_database
def test_the_last_progress_of_a_burst_shows_in_the_in_process_processor(project):
    burst = """printf '{"progress": {"done": %s}}\\n' 1 2 3 >> "$QUEUED_OUTPUT"
        until [ -e go ]; do sleep 0.05; done"""
    project.configure(imports=[], services={"job": {"command": ["sh", "-c", burst]}})
    job = project.queue.add("job")

    with ThreadPoolExecutor() as threads:
        drained = threads.submit(testing.drain, project.queue)
        try:
            wait_until(lambda: project.sql("SELECT progress_done FROM queue") == [(3,)], "progress")
        finally:
            (project.path / "go").touch()

    assert [task.id for task in drained.result()] == [job]
