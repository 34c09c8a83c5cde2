"""When a PHP program's trial is a success, and what its error says when it is not."""

import pytest

from queued import Fail, Snooze, testing
from queued.services.commands.lines import CommandFailed
from queued.services.commands.program import Command
from tests.support.programs import require_program
from tests.support.project import REPOSITORY

START = f"<?php require '{REPOSITORY}/queued/php/queued.php';"
HOOKS = ["child_tasks_completed", "cleanup"]
QUEUE = "new Queued\\Queue(new PDO('sqlite::memory:'))"


@pytest.fixture
def script(tmp_path):
    """Runs one step of a PHP file that loads queued.php, and returns its result."""

    def run(code, steps=HOOKS, command=None, **columns):
        (tmp_path / "job.php").write_text(f"{START} {code}")
        command = command or [require_program("php"), "-d", "error_reporting=-1", "job.php"]
        return testing.run(Command(command, str(tmp_path), steps), **columns).result

    return run


@pytest.mark.parametrize("ending", ["die('no ERP');", "exit(0);", "str_repeat('x', 10 ** 8);"])
@pytest.mark.parametrize(
    "code",
    [
        "END Queued\\run(fn () => 1);",
        "Queued\\run(new class { function __construct() { END } });",
        f"Queued\\run(new class ({QUEUE}) {{ function __construct($queue) {{ END }} }});",
        "Queued\\run(function () { END });",
        "Queued\\run(new class { function execute() {} function __destruct() { END } });",
        "class Mail { static $a; function __destruct() { END } }"
        "Queued\\run(function () { Mail::$a = new Mail(); });",
        "Queued\\run(function () { register_shutdown_function(function () { END }); });",
        "register_shutdown_function(fn () => exit(0)); Queued\\run(function () { END });",
        f"{QUEUE}; Queued\\Task::current()->progress(1); END",
    ],
)
def test_a_program_that_ends_before_it_has_finished_fails_the_trial(script, code, ending):
    said = {"d": "no ERP", "e": "exited with", "s": "Allowed memory size|exited with 255"}

    with pytest.raises(CommandFailed, match=said[ending[0]]):
        script(f"ini_set('memory_limit', '8M'); {code.replace('END', ending)}")


@pytest.mark.parametrize("step", HOOKS)
def test_a_hook_that_dies_fails(script, step):
    hooks = "function childTasksCompleted() { die(); } function cleanup() { die(); }"

    with pytest.raises(CommandFailed, match="ended the program before it returned"):
        script(f"Queued\\run(new class {{ function run() {{}} {hooks} }});", step=step)


def test_a_script_without_run_must_say_that_it_has_succeeded(script):
    with pytest.raises(CommandFailed, match=r"without its result: .* Queued\\succeed"):
        script("")
    with pytest.raises(CommandFailed, match="exited with 3"):
        script("Queued\\succeed(); exit(3);")
    with pytest.raises(Snooze):
        script("Queued\\Task::current()->snooze(5);")
    assert script("echo 'log'; Queued\\succeed(5); exit(0);") == 5


def test_a_script_that_only_adds_tasks_is_judged_by_its_exit_code(script):
    assert script(f"{QUEUE}; echo 7;") == 7
    with pytest.raises(CommandFailed, match="exited with 3"):
        script(f"{QUEUE}; exit(3);")


@pytest.mark.parametrize("child", ["", "die();", "throw new Exception();", "nothing();"])
def test_a_program_that_the_job_starts_does_not_speak_for_the_task(script, tmp_path, child):
    (tmp_path / "child.php").write_text(f"{START} touch('ran'); {child}")

    assert script("Queued\\run(function () { exec(PHP_BINARY . ' child.php'); return 5; });") == 5
    assert (tmp_path / "ran").exists()


def test_a_started_programs_success_does_not_hide_a_death(script, tmp_path):
    (tmp_path / "child.php").write_text(f"{START} Queued\\succeed();")

    with pytest.raises(CommandFailed, match="without its result"):
        script("exec(PHP_BINARY . ' child.php'); die(); Queued\\succeed();")


@pytest.mark.parametrize("child", ["exit(0);", "throw new Exception();", "return 6;"])
def test_a_forked_child_does_not_speak_for_the_task(script, child):
    fork = f"if (!pcntl_fork()) {{ {child} }} pcntl_wait($status);"

    assert script(f"Queued\\run(function () {{ {fork} return 5; }});") == 5


def test_a_later_program_of_a_shell_script_does_not_hide_a_death(script, tmp_path):
    (tmp_path / "add.php").write_text(f"{START} {QUEUE};")
    command = ["sh", "-c", "php job.php; php add.php"]

    assert script("Queued\\run(fn () => 5);", command=command) == 5
    with pytest.raises(CommandFailed, match="without its result: no ERP"):
        script("die('no ERP'); Queued\\run();", command=command)


@pytest.mark.parametrize(
    "code",
    [
        "Queued\\run(function () { THROW });",
        "Queued\\run(new class { function __construct() { THROW } });",
        "Queued\\run(new class { function execute() {} function __destruct() { THROW } });",
    ],
)
@pytest.mark.parametrize(
    ("parent", "is_final"), [("RuntimeException", False), ("Queued\\Fail", True)]
)
def test_an_exceptions_class_is_the_error_type(script, code, parent, is_final):
    declare = f"eval('namespace App; class CarrierDown extends \\{parent} {{}}'); echo 'starting';"

    with pytest.raises(CommandFailed) as raised:
        script(declare + code.replace("THROW", "throw new App\\CarrierDown('no answer');"))

    text = str(raised.value)
    assert (raised.typename, text.splitlines()[0]) == ("CarrierDown", "no answer")
    assert isinstance(raised.value, Fail) == is_final
    assert is_final or ("job.php:1" in text and "starting" in text)


def test_a_fatal_error_is_told_even_if_php_prints_none(script):
    quiet = "ini_set('display_errors', '0'); ini_set('log_errors', '0');"
    leak = "ini_set('memory_limit', '8M'); for ($a = null; ; $a = [$a, str_repeat('x', 200)]);"

    with pytest.raises(CommandFailed, match=r"^Allowed memory size"):
        script(f"{quiet} Queued\\run(function () {{ {leak} }});")


def test_a_generator_is_not_taken_for_finished_work(script):
    with pytest.raises(CommandFailed, match="would never run"):
        script("Queued\\run(function () { yield 1; });")


@pytest.mark.parametrize(
    ("method", "is_done"),
    [
        ("run(Old\\Task $task) {}", False),
        ("run(Old\\Task $task): int { return 0; }", False),
        ("run($task) { $task->getMetaData(); return ''; }", False),
        ("run(Old\\Task $task) { return 1; }", True),
        ("run(Old\\Task $task): void { $task->getId(); }", True),
        ("run(Queued\\Task $task) { return 0; }", True),
        ("run($task) {}", True),
    ],
)
def test_only_a_class_for_the_older_queue_must_return_true(script, method, is_done):
    code = "class_alias(Queued\\Task::class, 'Old\\Task');"
    code += f"Queued\\run(new class {{ function {method} }});"

    if is_done:
        assert script(code) in (None, 0, 1)
    else:
        with pytest.raises(CommandFailed, match="work is not done") as raised:
            script(code)
        assert not isinstance(raised.value, Fail)


def test_an_older_hook_that_returns_nothing_fails_for_good(script):
    job = "function run() {} function childTasksCompleted($task) { $task->getChildFailed(); }"

    with pytest.raises(Fail, match="childTasksCompleted returned null"):
        script(f"Queued\\run(new class {{ {job} }});", step="child_tasks_completed")


def test_a_class_with_hooks_needs_steps_that_name_them_or_leave_them_out(script):
    code = "Queued\\run(new class { function run() { return 5; } %s function cleanup() {} });"

    with pytest.raises(Fail, match=r'add steps = \["cleanup"\]'):
        script(code % "public", steps=[])
    assert script(code % "public", steps=["run"]) == script(code % "private", steps=[]) == 5
