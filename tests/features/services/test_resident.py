"""Resident commands, with a minimal program that knows only the manual's protocol."""

import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from queued import ConfigError, testing
from tests.support.manual import blocks, run_console, save_files
from tests.support.processes import is_alive
from tests.support.project import REPOSITORY
from tests.support.waiting import wait_until

PROGRAM = [sys.executable, "-I", str(REPOSITORY / "tests" / "support" / "resident.py")]


def register(project, name="app.*", **settings):
    section = {"command": PROGRAM, "resident": True, **settings}
    project.configure(services={name: section}, defaults={"max_executions": 1})


def run(project, *payloads, model="app.job", **options):
    ids = [project.queue.add(model, payload, **options) for payload in payloads]
    project.drain()
    return [project.queue.get(each) for each in ids]


def starts(project):
    return (project.path / "starts").read_text().splitlines()


def pids(tasks):
    return [task.result["pid"] for task in tasks]


@pytest.mark.every_database
def test_a_process_serves_max_tasks_in_order_and_is_then_replaced(project):
    register(project, max_tasks=4, env={"APP_ENV": "prod"})
    project.configure(processor={"workers": 1})

    tasks = run(project, *[{}] * 10)

    assert [pids(tasks).count(pid) for pid in dict.fromkeys(pids(tasks))] == [4, 4, 2]
    assert {(task.number_of_trials, task.result["env"]) for task in tasks} == {(1, "prod")}
    assert starts(project) == [f"{task.id} run" for task in tasks]
    assert not any(map(is_alive, pids(tasks)))


def test_the_manual_s_program_works(project):
    save_files(project, "commands.md", "A minimal program")
    project.env["QUEUED_DATABASE_URL"] = project.database_url

    run_console(project, blocks("commands.md", "A minimal program", "console")[0])


def test_sections_with_one_command_share_its_process_and_inherit_from_their_prefix(project):
    register(project, max_executions=7, timeout="1h")
    register(project, "other.job")
    project.configure(services={"app.slow": {"timeout": "200ms"}}, processor={"workers": 1})
    slow = project.queue.add("app.slow", {"sleep": 600}, max_executions=1)
    ids = [project.queue.add(model) for model in ("app.a", "app.slow", "other.job", "ap")]

    project.drain()

    *known, unknown = map(project.queue.get, ids)
    assert project.queue.get(slow).error_type == "Timeout"
    assert len(set(pids(known))) == 1
    assert unknown.error_type == "UnknownService"
    settings = {each["model"]: each["settings"] for each in project.report("services")}
    assert settings["app.slow"].items() >= {"max_executions": 7, "timeout": 0.2}.items()


def test_a_prefix_also_registers_a_command_that_starts_for_each_task(project):
    command = ["sh", "-c", 'echo "$QUEUED_MODEL $APP_ENV"']
    project.configure(
        services={"app.*": {"command": command, "env": {"APP_ENV": "prod"}}},
        processor={"unknown_service_wait": "1h"},
    )
    project.invoke("add", "app.label")

    project.drain()

    assert project.queue.get(1).result == "app.label prod"


def test_stray_output_is_the_task_s_log_and_large_lines_pass(project):
    register(project)

    noisy, large = run(project, {"print": '{"result": 1}\n' * 20_000}, {"a": "é" * 1_000_000})

    assert noisy.status == "Complete" and "pid" in noisy.result
    assert '{"result": 1}' in project.invoke("logs", noisy.id).stdout
    assert large.result["size"] > 1_000_000
    assert "result" not in project.invoke("logs", large.id).stdout


@pytest.mark.parametrize(
    ("payload", "error"),
    [
        ({"write": "hello\n"}, "not valid: 'hello' is not JSON"),
        ({"write": '{"result": 1}\n'}, 'it must name the running task, as in {"task": 2'),
        ({"write": '{"task": 1, "result": 1}\n'}, "it must name the running task"),
        ({"write": '{"task": 2, "reslut": 1}\n'}, 'did you mean "result"'),
        ({"write": '{"task": 2, "error": 1}\n'}, "error takes an object"),
        ({"write": '{"task": 2, "suspended": true}\n'}, "no call was answered with suspend"),
        ({"exit": 0, "print": "bye"}, "exited with 0\n\nIt had printed:\nbye"),
        ({"sleep": 600, "print": "stuck here"}, "stuck here"),
    ],
)
def test_a_program_that_misbehaves_fails_only_that_trial(project, payload, error):
    register(project, timeout="1s")
    project.configure(processor={"workers": 1})

    before, failed, after = run(project, {}, payload, {})

    assert failed.status == "Error" and error.lower() in failed.error.lower()
    assert (after.status, after.number_of_trials) == ("Complete", 1)
    assert len(set(pids([before, after]))) == 2
    assert not is_alive(before.result["pid"])


def test_a_program_that_exits_between_tasks_costs_nothing(project):
    register(project)

    tasks = run(project, *[{"leave": True}] * 6)

    assert {(task.status, task.number_of_trials, task.error) for task in tasks} == {
        ("Complete", 1, None)
    }
    assert starts(project) == [f"{task.id} run" for task in tasks]


def test_a_program_that_never_reads_a_task_fails_it_rather_than_start_for_ever(project):
    register(project)
    project.write("leaves", "")

    [task] = run(project, {})

    assert "exited with 0; it had not read its task" in task.error


def test_a_cancel_ends_the_process(project):
    register(project)
    project.configure(processor={"workers": 1})
    first = project.queue.add("app.job")
    stuck = project.queue.add("app.job", {"sleep": 600})
    last = project.queue.add("app.job")
    project.start()
    wait_until(lambda: (project.path / "starts").exists() and f"{stuck} run" in starts(project))

    project.queue.cancel(stuck)

    project.wait_for(stuck, "Cancelled")
    project.wait_for(last, "Complete")
    assert not is_alive(project.queue.get(first).result["pid"])


def test_a_process_past_max_worker_memory_is_replaced(project):
    register(project)
    project.configure(processor={"workers": 1, "max_worker_memory": "150MB", "batch_size": 1})

    tasks = run(project, {}, {"hold": 200_000_000}, {})

    assert pids(tasks)[0] == pids(tasks)[1] != pids(tasks)[2]


@pytest.mark.parametrize(
    ("marker", "cause"),
    [
        ("broken", "exited with 1: the application is broken"),
        ("hangs", "was not ready within import_timeout: connecting"),
    ],
)
def test_a_program_that_is_not_ready_refuses_a_reload_and_uses_no_trial(project, marker, cause):
    register(project)
    project.configure(processor={"workers": 1, "import_timeout": "2s"})
    project.start()
    before = project.queue.add("app.job")
    project.wait_for(before, "Complete")
    file = project.write(marker, "")

    refused = project.run("reload", "--wait", exit_code=1)
    leaving = project.queue.add("app.job", {"leave": True})
    waiting = project.queue.add("app.job")

    assert cause in refused.stdout + refused.stderr
    project.wait_for(leaving, "Complete")
    assert len(set(pids(map(project.queue.get, [before, leaving])))) == 1
    wait_until(lambda: cause in " ".join(project.invoke("status").stdout.split()))
    assert project.queue.get(waiting).number_of_trials == 0
    file.unlink()
    project.wait_for(waiting, "Complete", number_of_trials=1)


def test_a_reload_replaces_the_process(project):
    register(project)
    project.start()
    before = project.queue.add("app.job")
    project.wait_for(before, "Complete")

    project.run("reload", "--wait")

    wait_until(lambda: not is_alive(project.queue.get(before).result["pid"]))
    project.wait_for(project.queue.add("app.job"), "Complete")


@pytest.mark.every_database
def test_after_a_kill_of_the_processor_no_program_or_file_is_left_and_the_task_runs_again(project):
    register(project, max_executions=2)
    project.env["TMPDIR"] = folder = tempfile.mkdtemp(dir=project.path)
    first = project.queue.add("app.job")
    slow = project.queue.add("app.job", {"sleep": 1})
    project.configure(processor={"workers": 1})
    processor = project.start()
    wait_until(lambda: (project.path / "starts").exists() and f"{slow} run" in starts(project))
    programs = psutil.Process(processor.popen.pid).children(recursive=True)

    processor.popen.kill()

    wait_until(lambda: not any(is_alive(each.pid) for each in programs))
    project.drain()
    assert [project.queue.get(each).status for each in (first, slow)] == ["Complete"] * 2
    assert not list(Path(folder).glob("queued-command-*"))


def test_it_runs_in_an_application_s_own_process(project):
    register(project)
    ids = [project.queue.add("app.job", {"leave": True}) for _ in range(3)]

    testing.drain(project.queue)

    tasks = list(map(project.queue.get, ids))
    assert len(set(pids(tasks))) == 3
    project.write("broken", "")
    with pytest.raises(ConfigError, match="the application is broken"):
        testing.drain(project.queue)


def test_it_stays_in_an_ordinary_worker_if_the_defaults_are_shared(project):
    register(project)
    project.configure(defaults={"shared": True})

    assert [task.status for task in run(project, {}, {})] == ["Complete"] * 2


@pytest.mark.parametrize(
    ("name", "section", "problem"),
    [
        ("a.*", {"target": "m:f"}, "ends in *, so it needs a command"),
        ("a", {"resident": True}, "resident and env are for a command"),
        ("a", {"command": ["x"], "max_tasks": 5}, "add resident = true"),
        ("a", {"command": ["x"], "resident": True, "steps": ["cleanup"]}, "remove steps"),
        ("a", {"command": ["x"], "resident": True, "shared": True}, "cannot be shared"),
        ("a", {"command": ["no-such-program"], "resident": True}, "cannot start the command"),
    ],
)
def test_a_wrong_section_is_refused(project, name, section, problem):
    project.configure(services={name: section})

    assert problem in project.run("services", exit_code=None).stderr
