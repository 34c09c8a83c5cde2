"""`Queued\\serve`, examples/symfony and the manual's adapter, with the real `php`."""

import json

import pytest

from tests.support.manual import blocks, run_console, save_files
from tests.support.old_tables import create_tree_table
from tests.support.php import LIBRARY, dsn
from tests.support.programs import require_program

pytestmark = pytest.mark.every_database

PRELUDE = rf"""<?php
    namespace App;
    require '{LIBRARY}';
    use Queued\{{Fail, Snooze, Task, TaskFailed, WaitTimeout}};

    function note(mixed $what): mixed
    {{
        file_put_contents('notes', json_encode($what) . "\n", FILE_APPEND);
        return $what;
    }}

    class Down extends \RuntimeException
    {{
        public function __construct(private int $status) {{ parent::__construct("é $status", 7); }}
        public function status(): int {{ return $this->status; }}
    }}

    class Double
    {{
        public function execute(array $payload): int
        {{
            return 2 * note($payload['n'] ?? throw new Fail('no number'));
        }}
    }}
"""


@pytest.fixture
def serve(project):
    """Registers PHP classes under the prefix `App\\`, and returns a function that runs tasks."""

    def register(classes, arguments="", **settings):
        project.write("worker.php", f"{PRELUDE} {classes} \\Queued\\serve({arguments});")
        command = [require_program("php"), "-d", "error_reporting=-1", "worker.php"]
        project.configure(
            services={"App\\*": {"command": command, "resident": True, **settings}},
            defaults={"backoff": 0, "max_executions": 2},
            processor={"workers": 1},
        )

    return register


def run(project, *payloads, model="App\\Job", **options):
    ids = [project.queue.add(model, payload, **options) for payload in payloads or [{}]]
    project.drain()
    return [project.queue.get(each) for each in ids]


def job(body):
    return f"class Job {{ public function run(Task $task) {{ {body} }} }}"


def notes(project):
    return [json.loads(line) for line in (project.path / "notes").read_text().splitlines()]


def test_a_workflow_runs_each_part_once_across_a_failure_a_sleep_and_a_wait(project, serve):
    serve(
        job("""
            $label = $task->checkpoint('label', fn ($n) => note(['id' => $n, 'kg' => 1.0]), 'é');
            $task->number_of_trials > 1 or throw new Down(500);
            try {
                $task->sleep('pause', 0.05);
            } catch (\\Exception) {
                note('caught the suspension');
            } finally {
                $task->checkpoint('finally', fn () => note('finally'));
            }
            try {
                $task->waitFor('never', new \\DateTimeImmutable('-1 second'));
            } catch (WaitTimeout) {
                $packed = $task->waitFor('packed');
            }
            return [$label, $packed, $task->call('one', Double::class, ['n' => 4], priority: 1)];
        """)
    )
    project.queue.signal("packed", {"by": "hand"})
    task_id = project.queue.add("App\\Job")

    project.start()

    project.wait_for(task_id, "Complete")
    task = project.queue.get(task_id)
    assert task.result == [{"id": "é", "kg": 1.0}, {"by": "hand"}, 8]
    assert (task.number_of_trials, task.error_type) == (2, "Down")
    assert notes(project) == [{"id": "é", "kg": 1.0}, "finally", 4]
    assert "label" in project.invoke("show", task.id).stdout


def test_a_caught_exception_is_thrown_again_and_one_that_ends_the_trial_is_retried(project, serve):
    serve(
        job("""
            try {
                $task->checkpoint('first', fn () => throw new Down(note(503)));
            } catch (Down $down) {
                $seen = [$down->status(), $down->getMessage(), $down->getCode()];
            }
            $flaky = fn () => note($task->number_of_trials) > 1 ? 'up' : throw new Down(502);
            try {
                return [$seen, $task->checkpoint('second', $flaky)];
            } finally {
                $task->checkpoint('tidy', fn () => note('tidy'));
            }
        """)
    )

    [task] = run(project)

    assert task.result == [[503, "é 503", 7], "up"]
    assert notes(project) == [503, 1, "tidy", 2]


CONNECTIONS = {
    "doctrine": "\\Doctrine\\DBAL\\DriverManager::getConnection(['url' => '{url}'])",
    "pdo": "new \\PDO('{dsn}')",
}


def connect(project, kind):
    """PHP that makes `$db`, and a `$queue` on it."""
    made = CONNECTIONS[kind].format(url=project.database_url, dsn=dsn(project.database_url))
    return f"require 'Doctrine/DBAL/autoload.php'; $db = {made}; $queue = new \\Queued\\Queue($db);"


@pytest.mark.parametrize("kind", CONNECTIONS)
def test_a_transaction_that_is_left_open_takes_no_later_task_s_work_with_it(project, serve, kind):
    body = """
        global $db, $queue;
        if ($how = $task->payload['how'] ?? null) { $db->beginTransaction(); }
        match ($how) {
            'throw' => throw new Down(500),
            'checkpoint' => $task->checkpoint('a', fn () => 1),
            'sleep' => $task->sleep('a', 0),
            default => $queue->add('echo', ['by' => $task->id]),
        };
    """
    serve(connect(project, kind) + job(body), max_executions=1)
    ways = "throw", "return", "checkpoint", "sleep"

    *failed, good = run(project, *({"how": how} for how in ways), {})

    errors = ["Down", "OpenTransaction", "CheckpointError", "CheckpointError"]
    assert [(task.status, task.error_type) for task in failed] == [("Error", e) for e in errors]
    assert [task.payload for task in project.queue.list(model="echo")] == [{"by": good.id}]


def test_a_caught_exception_of_doctrine_keeps_its_cause(project, serve):
    body = """
        try {
            $task->checkpoint('a', fn () => $GLOBALS['db']->executeStatement('DELETE FROM nope'));
        } catch (\\Doctrine\\DBAL\\Exception\\DriverException $error) {
            note([$error->getSQLState(), $error->getCode(), $error::class]);
        }
        $task->checkpoint('b', fn () => 1);
        $task->number_of_trials > 1 or throw new Down(500);
    """
    serve(connect(project, "doctrine") + job(body))

    [task] = run(project)

    first, second = notes(project)
    assert task.status == "Complete" and first[0] and first == second


def test_calls_give_results_or_failures_and_an_uncaught_one_undoes(project, serve):
    serve(
        job("""
            $task->undo('refund', Double::class, ['n' => 100]);
            $tasks = [['model' => Double::class, 'payload' => ['n' => 1]], [Double::class]];
            [$good, $bad] = $task->callMany('both', $tasks, returnErrors: true);
            $task->updateMeta('seen', [$good, $bad instanceof TaskFailed, $bad->task->error]);
            $task->call('fails', Double::class);
        """)
    )

    [task] = run(project)

    assert task.meta_data == {"seen": [2, True, "no number"]}
    assert (task.status, task.error_type, task.number_of_trials) == ("Error", "TaskFailed", 1)
    assert notes(project) == [1, 100]


def test_hooks_run_without_steps_and_read_the_children(project, serve):
    serve("""
        class Job
        {
            public function run(Task $task): void
            {
                foreach ($task->payload['numbers'] as $n) {
                    $task->addChild(Double::class, ['n' => $n]);
                }
            }

            public function childTasksCompleted(Task $task): array
            {
                $results = array_column([...$task->children('Complete')], 'result');
                return [array_sum($results), $task->child_counts['Error'], $task->child_failed];
            }

            public function cleanup(Task $task): void
            {
                note("cleaned $task->id");
            }
        }
    """)

    tasks = run(project, {"numbers": [None, *range(600)]}, {"numbers": []}, {"numbers": [4]})

    assert [task.result for task in tasks] == [[599 * 600, 1, True], [0, 0, False], [8, 0, False]]
    cleaned = [each for each in notes(project) if isinstance(each, str)]
    assert cleaned == [f"cleaned {task.id}" for task in tasks]
    # Once a class is known to have no hooks, its tasks share their starts again.
    assert len({each.last_processed for each in project.queue.list(limit=700)}) < 300


def test_a_chunk_gives_each_task_its_own_outcome(project, serve):
    serve(
        """
        class Job
        {
            public function run(array $tasks): array
            {
                note(count($tasks));
                $tasks[array_key_last($tasks)]->updateMeta('last', true);
                return array_map(fn ($t) => $t->payload['n'] ?? new Fail('no number'), $tasks);
            }
        }
        class Sum
        {
            public function execute(array $payloads): void
            {
                note(array_sum(array_column($payloads, 'n')));
            }
        }
        """,
        chunk=10,
    )

    tasks = run(project, {"n": 1}, {}, {"n": 3})
    run(project, {"n": 10}, {"n": 20}, model="App\\Sum")

    assert [(task.result, task.error) for task in tasks] == [
        (1, None),
        (None, "no number"),
        (3, None),
    ]
    assert tasks[2].meta_data == {"last": True}
    assert notes(project) == [3, 30]


@pytest.mark.any_database
class TestOnOneDatabase:
    def test_an_import_names_the_models_that_no_prefix_covers(self, project, serve):
        serve("")
        create_tree_table(project, [{"task_worker_class": each} for each in ("App\\A", "Other")])

        said = project.invoke("db", "import", "tasks", "--dry-run").stderr

        assert "No service here runs Other." in said

    @pytest.mark.parametrize(
        ("body", "error_type", "error", "is_same_process"),
        [
            ("throw new Down(500);", "Down", "é 500", True),
            ("throw new \\Error('a', 0, new \\PDOException('gone'));", "Error", "gone", False),
            ("return false;", "ReturnedFalse", "returned false", True),
            ("$task->addChild('a', dely: 1);", "InvalidArgumentException", '"delay"', True),
            ("echo 'so far'; exit(0);", "CommandFailed", "so far", False),
            (
                "$task->checkpoint('a', fn () => die());",
                "CommandFailed",
                "ended the program",
                False,
            ),
            (
                "ini_set('memory_limit', '8M'); for ($a = []; ; $a = [$a, str_repeat('x', 99)]);",
                "CommandFailed",
                "Allowed memory size",
                False,
            ),
            ("posix_kill(getmypid(), 9);", "CommandFailed", "signal 9", False),
            ("echo 'waiting'; sleep(600);", "Timeout", "waiting", False),
            ("$task->checkpoint('a', fn () => STDIN);", "CheckpointError", "a resource", True),
            ("$task->sleep('a', 0); $task->sleep('a', 0);", "CheckpointError", "used twice", True),
            (
                "try { $task->sleep('a', 99); } catch (\\Throwable) {}",
                "CheckpointError",
                "was swallowed",
                True,
            ),
            ("$GLOBALS['first']->progress(1);", "LogicException", "task 1 has ended", True),
        ],
    )
    def test_a_failure_ends_only_its_trial(
        self, project, serve, body, error_type, error, is_same_process
    ):
        code = f"if (!$task->payload) {{ $GLOBALS['first'] ??= $task; return getmypid(); }} {body}"
        serve(job(code), max_executions=1)
        timeouts = None, "2s" if error_type == "Timeout" else None, None
        for payload, timeout in zip([{}, {"fails": True}, {}], timeouts, strict=True):
            project.queue.add("App\\Job", payload, timeout=timeout)

        project.drain()

        before, failed, after = project.queue.list()
        assert (failed.status, failed.error_type) == ("Error", error_type)
        assert error in failed.error
        assert (after.status, after.number_of_trials) == ("Complete", 1)
        assert (before.result == after.result) == is_same_process

    def test_the_log_has_the_job_s_lines_and_output_in_order(self, project, serve):
        body = "echo 1, PHP_EOL; $task->log('two', ['n' => 2], 'warning');"
        serve(job(f"{body} $task->log('x', ['e' => new Down(9)], 'notice'); ob_start(); echo 3;"))

        [task] = run(project)

        lines = [(each.level, each.text) for each in project.queue.logs(task.id)]
        level, text = lines.pop(2)
        assert level == "info" and "Down: é 9" in text
        assert lines == [("stdout", "1"), ("warning", "two n=2"), ("stdout", "3")]

    @pytest.mark.parametrize("failure", ["throw new Down(500)", "exit(3)"])
    def test_a_failed_reset_keeps_the_result_and_replaces_the_process(
        self, project, serve, failure
    ):
        serve(job("return getmypid();"), f"after: fn () => {failure}")

        first, second = run(project, {}, {})

        assert {(task.status, task.number_of_trials) for task in (first, second)} == {
            ("Complete", 1)
        }
        assert first.result != second.result

    def test_a_payload_arrives_as_its_parameter_asks(self, project, serve):
        serve(
            "",
            """fn ($model) => match ($model) {
                'App\\Text' => fn (string $payload) => $payload,
                'App\\Object' => fn (object $payload) => $payload->a->b,
            }""",
        )

        [text] = run(project, {"a": 10**20}, model="App\\Text")
        [member] = run(project, {"a": {"b": 1}}, model="App\\Object")

        assert (text.result, member.result) == ('{"a":100000000000000000000}', 1)

    def test_programs_that_a_job_starts_or_forks_do_not_speak_for_it(self, project, serve):
        inner = f"require '{LIBRARY}'; Queued\\\\succeed(1); echo 'inner';"
        serve(
            job(f"""
                $printed = shell_exec('php -r ' . escapeshellarg("{inner}"));
                if (!$pid = pcntl_fork()) {{ return 'the child'; }}
                pcntl_waitpid($pid, $status);
                return $printed;
            """)
        )

        assert [task.result for task in run(project, {}, {})] == ["inner", "inner"]

    def test_each_kind_of_script_says_what_it_needs(self, project):
        php = require_program("php")
        project.write("run.php", f"{PRELUDE} {job('$task->sleep(1, 1);')} \\Queued\\run();")
        project.write("serve.php", f"{PRELUDE} \\Queued\\serve();")
        services = {"App\\Job": {"command": [php, "run.php"]}, "b": {"command": [php, "serve.php"]}}
        project.configure(services=services, defaults={"max_executions": 1})

        assert "sleep needs a resident worker" in run(project)[0].error
        assert "needs resident = true" in run(project, model="b")[0].error
        project.configure(services={"App\\Job": {"resident": True}})
        assert "inside Queued\\serve()" in project.run("services", exit_code=None).stderr


def test_the_symfony_example_ships_orders_and_refuses_code_that_does_not_parse(example):
    php, project = require_program("php"), example("symfony")
    run_console(project, blocks("php.md", "Run the example")[0])
    processor = project.start()
    assert project.spawn("place_order.php", program=php).wait() == 2
    ship = project.path / "src" / "Job" / "Ship.php"
    source = ship.read_text()

    ship.write_text(source + "}")
    refused = project.run("reload", "--wait", exit_code=1)
    ship.write_text(source.replace("'bought' =>", "'labels' =>"))
    project.run("reload", "--wait")
    processor.stop()
    for _ in range(3):
        assert project.spawn("place_order.php", "Mug", program=php).wait() == 0
    project.drain()

    assert "Ship.php" in refused.stdout + refused.stderr
    results = [task["result"] for task in project.report("list")]
    assert sorted(each.get("labels", 0) for each in results) == [0, 1, 1, 1]


def test_classes_for_the_older_queue_run_unchanged_through_the_manual_s_adapter(project):
    save_files(project, "php-moving.md", "Job classes that use their old queue")
    project.write("queued.php", LIBRARY.read_text())
    project.write(
        "vendor/autoload.php",
        r"""<?php
        namespace App;
        use Old\{Queue, Task};

        class Import
        {
            public function run(Task $task)
            {
                foreach (['a.xml', 'b.xml'] as $file) {
                    $child = new Task(File::class, false, ['file' => $file]);
                    $child->setMaxExecutions(2);
                    $child->setTimeout('+1 hour');
                    $task->addChild($child);
                    (new Queue())->enqueue($child);
                }
                (new Queue())->enqueue(new Task(File::class, 'other', ['file' => 'c.xml']));
                return true;
            }

            public function childTasksCompleted(Task $task)
            {
                return !$task->getChildFailed();
            }

            public function cleanup(Task $task)
            {
                file_put_contents("cleaned", json_encode($task->getMetaData()));
            }
        }

        class File
        {
            public function run(Task $task)
            {
                $file = $task->getMetaData()['file'];
                $task->updateMetaData($file, $task->getTimesExecuted(), true);
                return $file === 'b.xml' ? null : true;
            }
        }
        """,
    )
    command = [require_program("php"), "old_worker.php"]
    project.configure(
        services={"App\\*": {"command": command, "resident": True}}, defaults={"backoff": 0}
    )
    project.env["PDO_DSN"] = dsn(project.database_url)
    create_tree_table(project, [{"task_worker_class": "App\\Import", "queue_group": "import"}])
    project.invoke("db", "import", "tasks", "--timezone", "UTC")

    project.drain()

    tasks = sorted(project.queue.list(), key=lambda task: task.id)
    assert sorted((t.run_category, t.status, t.number_of_trials) for t in tasks) == [
        ("import", "Complete", 1),
        ("import", "Error", 1),
        ("import", "Error", 2),
        ("other", "Complete", 1),
    ]
    assert all(task.deadline for task in tasks if task.parent_id)
    assert json.loads((project.path / "cleaned").read_text()) == {"a.xml": 1, "b.xml": 2}
