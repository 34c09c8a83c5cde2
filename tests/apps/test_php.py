"""queued.php, examples/php and the manual's way in from a PHP queue, with the real `php`."""

import json
import subprocess
import time
from datetime import UTC, datetime

import pytest
from sqlalchemy import make_url

from queued import Fail, Snooze, testing
from queued.services.command import Command, CommandFailed
from tests.support.manual import blocks, run_console, stale_excerpts
from tests.support.old_tables import create_flat_table, create_tree_table
from tests.support.programs import require_program
from tests.support.project import REPOSITORY
from tests.support.waiting import wait_until

LIBRARY = REPOSITORY / "queued" / "php" / "queued.php"
HOOKS = ["child_tasks_completed", "cleanup"]
OLD_WORKER = r"""<?php
    require 'LIBRARY';
    class_alias(Queued\Task::class, 'Old\Task');

    class Import
    {
        public function run(Old\Task $task)
        {
            $task->updateMetaData($task->getMetaData()['file'], $task->getTimesExecuted(), true);
            return true;
        }

        public function childTasksCompleted(Old\Task $task)
        {
            return [$task->getQueueGroup(), $task->getChildFailed(), $task->getMetaData()];
        }

        public function cleanup(Old\Task $task)
        {
            touch("cleaned-{$task->getId()}");
        }
    }

    Queued\run();
""".replace("LIBRARY", str(LIBRARY))


def dsn(database_url):
    """On MySQL it names no charset, which an application's own connection may not either."""
    url = make_url(database_url)
    if url.get_backend_name() == "sqlite":
        return f"sqlite:{url.database}"
    driver = "pgsql" if url.get_backend_name() == "postgresql" else "mysql"
    password = f";password={url.password}" if url.password else ""
    address = f"host={url.host};port={url.port};dbname={url.database}"
    return f"{driver}:{address};user={url.username}{password}"


def php_arguments(code):
    return [
        require_program("php"),
        "-d",
        "error_reporting=-1",
        "-r",
        f"require '{LIBRARY}'; {code}",
    ]


@pytest.fixture
def produce(project):
    """Runs PHP code that has `$pdo` and `$queue`, and returns the value of its `$said`."""

    def run(code, arguments=""):
        project.invoke("db", "upgrade")
        start = f"$pdo = new PDO('{dsn(project.database_url)}');"
        start += f"$queue = new Queued\\Queue($pdo, {arguments});"
        script = php_arguments(f"{start} {code} echo json_encode($said);")
        done = subprocess.run(script, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, ""), done.stdout
        return json.loads(done.stdout)

    return run


@pytest.fixture
def job(tmp_path):
    """Runs one step of a PHP class with these methods."""

    def run(methods, payload=None, **columns):
        code = f"class Job {{ {methods} }} Queued\\run('Job');"
        return testing.run(Command(php_arguments(code), str(tmp_path), HOOKS), payload, **columns)

    return run


def test_the_example_ships_an_order_and_a_refused_one_leaves_no_task(example, database):
    php, project = require_program("php"), example("php")
    if database != "sqlite":
        project.env |= {"DATABASE_URL": project.database_url, "PDO_DSN": dsn(project.database_url)}

    run_console(project, blocks("php.md", "Run the example")[0])

    assert project.spawn("place_order.php", program=php).wait() == 2
    [task] = project.report("list", "--model", r"App\Shipment")
    assert task["result"] == {"labels": ["1: Théière", "2: Mug"], "refused": 1}
    assert not list((project.path / "labels").iterdir())
    assert stale_excerpts("php.md") == []


def test_the_manual_leads_from_the_old_table_to_finished_tasks(project):
    require_program("php")
    rows = [{"model": r"App\Label", "payload": json.dumps({"order": n})} for n in (6, 7, 8)]
    create_flat_table(project, [rows[0] | {"status": "Complete"}, *rows[1:]])
    project.env |= {"DATABASE_URL": project.database_url, "PDO_DSN": dsn(project.database_url)}

    page = blocks("php.md")
    start = [block.heading for block in page].index("Moving from another table queue")
    for block in page[start:]:
        if block.file:
            project.write(block.file, block.text)
        elif block.language == "console":
            run_console(project, block)

    project.drain("--action=runQueues")
    results = sorted((task["id"], task["result"]) for task in project.report("list"))
    assert [result for _, result in results] == [f"labels/{n}.pdf" for n in (7, 8, 9)]


def test_an_existing_class_finishes_an_imported_tree(project):
    project.write("job.php", OLD_WORKER)
    command = [require_program("php"), "job.php"]
    project.configure(services={r"\Import": {"command": command, "steps": HOOKS}})
    rows = [
        {"status": "processing", "executed": 1, "queue_group": "import"},
        {"parent_id": 1, "status": "failed"},
        {"parent_id": 1, "meta_data": '{"file": "a.xml"}', "times_executed": 2},
    ]
    create_tree_table(project, [row | {"task_worker_class": r"\Import"} for row in rows])

    project.invoke("db", "import", "tasks")
    child, root = testing.drain(project.queue)

    assert (root.status, root.result) == ("Complete", ["import", True, {"a.xml": 3}])
    cleaned = {file.name for file in project.path.glob("cleaned-*")}
    assert cleaned == {f"cleaned-{child.id}", f"cleaned-{root.id}"}


@pytest.mark.also_on_mysql
@pytest.mark.parametrize("emulate", ["true", "false"])
def test_add_stores_every_option(produce, queue, emulate):
    began = time.time()

    full, delayed = produce(
        r"""
        date_default_timezone_set('Asia/Tokyo');
        $pdo->setAttribute(PDO::ATTR_EMULATE_PREPARES, EMULATE);
        $said = [
            $queue->add(
                'App\Étiquette🙂', ['text' => "'é' \\ 🙂", 'price' => 1.0], run_category: 'é ',
                priority: -2, run_at: new DateTime('2041-01-31 22:00:00.25'), max_executions: 0,
                timeout: 1.5, deadline: new DateTimeImmutable('2042-01-01T00:00+01:00'),
                meta_data: (object) ['user' => 7], break_on_child_fail: true, unique_key: 'clé',
            ),
            $queue->add('echo', delay: 3600.5, break_on_child_fail: false),
        ];
    """.replace("EMULATE)", f"{emulate})")
    )

    task = queue.get(full)
    assert (task.model, task.run_category, task.unique_key) == (r"App\Étiquette🙂", "é ", "clé")
    assert (task.payload, task.meta_data) == ({"text": "'é' \\ 🙂", "price": 1.0}, {"user": 7})
    assert (task.priority, task.max_executions, task.timeout) == (-2, 0, 1.5)
    assert task.run_at == datetime(2041, 1, 31, 13, 0, 0, 250_000, UTC)
    assert task.deadline == datetime(2041, 12, 31, 23, tzinfo=UTC)
    assert (task.break_on_child_fail, queue.get(delayed).break_on_child_fail) == (True, False)
    assert began <= queue.get(delayed).run_at.timestamp() - 3600 <= time.time() + 1


@pytest.mark.also_on_mysql
def test_a_unique_key_is_shared_with_python_and_is_free_once_its_task_is_final(produce, queue):
    holder = queue.add("echo", unique_key="clé")
    add = """
        foreach (['clé', 'Cle', 'Cle'] as $key) {
            $said[] = $queue->add('echo', unique_key: $key);
        }
    """

    held, other, again = produce(add)

    assert (held, again) == (holder, other)
    assert queue.add("echo", unique_key="Cle") == other != holder
    assert [task.id for task in testing.drain(queue)] == [holder, other]
    later = produce(add)
    assert [task.id for task in testing.drain(queue)] == later[:2]
    assert min(later) > other


def test_a_duplicate_in_a_transaction_never_runs(produce, queue):
    holder = queue.add("echo", unique_key="held")

    _, first, _ = produce("""
        $pdo->beginTransaction();
        foreach (['held', 'new', 'new'] as $key) {
            $said[] = $queue->add('echo', unique_key: $key);
        }
        $pdo->commit();
    """)

    assert [task.id for task in testing.drain(queue)] == [holder, first]
    assert all(task.final for task in queue.list())


def test_a_signal_by_plain_sql_arrives_with_its_commit_and_only_once(produce, project, queue):
    project.add_services("""
        from queued import current_task, service

        @service("await_payment")
        def await_payment():
            return current_task().wait_for("paid:7")
    """)
    task_id = queue.add("await_payment")
    project.start()
    wait_until(lambda: queue.get(task_id).run_at)

    state = produce("""
        $send = $pdo->prepare("INSERT INTO queue_signals (name, value) VALUES ('paid:7', ?)");
        foreach (['undone' => 'rollBack', 'A1' => 'commit'] as $reference => $end) {
            $pdo->beginTransaction();
            $send->execute([json_encode(['reference' => $reference])]);
            $pdo->$end();
        }
        try {
            $send->execute(['"late"']);
        } catch (PDOException $error) {
            $said = $error->getCode();
        }
    """)

    assert state.startswith("23")  # SQLSTATE's class for a key violation
    assert project.wait_for(task_id, "Complete").result == {"reference": "A1"}


@pytest.mark.servers_only
def test_add_finds_the_tables_in_their_schema(produce, project):
    schema = f"{make_url(project.database_url).database}_php"
    project.configure(schema=schema)

    task_id, again = produce(
        "$said = [$queue->add('echo', unique_key: 'k'), $queue->add('echo', unique_key: 'k')];",
        f"schema: '{schema}'",
    )

    assert [task.id for task in testing.drain(project.queue)] == [task_id] == [again]


def test_add_says_what_to_do_when_the_tables_are_missing(produce, project):
    url = make_url(project.database_url)
    name = "queued" if url.get_backend_name() == "sqlite" else url.database
    said = produce(
        "try { $queue->add('echo'); } catch (PDOException $error) {"
        "$said = [$error->getMessage(), $error->getCode(), $error->errorInfo[0]]; }",
        f"schema: '{name}_none'",
    )

    assert "run `queue db upgrade`" in said[0]
    assert said[1] == said[2]


def test_add_refuses_what_cannot_be_stored(produce, queue):
    said = produce(r"""
        $pdo->setAttribute(PDO::ATTR_ERRMODE, PDO::ERRMODE_SILENT);
        foreach ([
            fn () => $queue->add(str_repeat('x', 256)),
            fn () => $queue->add('echo', run_category: "caf\xe9"),
            fn () => $queue->add('echo', [1, 2]),
            fn () => $queue->add('echo', ['n' => NAN]),
            fn () => $queue->add('echo', ['text' => str_repeat('x', 9_000_000)]),
            fn () => $queue->add('echo', timeout: 0),
            fn () => $queue->add('echo', delay: 1, run_at: new DateTime()),
            fn () => (new Queued\Queue($pdo, 'absent'))->add('echo'),
        ] as $add) {
            try {
                $said[] = $add();
            } catch (InvalidArgumentException | PDOException $error) {
                $said[] = strtok($error->getMessage(), ' [');
            }
        }
        $said[] = $pdo->getAttribute(PDO::ATTR_ERRMODE) === PDO::ERRMODE_SILENT;
    """)

    assert said == ["model", "run_category", *["payload"] * 3, "timeout", "give", "SQLSTATE", True]
    assert list(queue.list()) == []


def test_a_job_has_the_calls_of_a_python_service(job):
    run = job(
        r"""
        function run($task) {
            echo 'printed, and not part of the result';
            $task->addChild('a');
            $deadline = new DateTime('2041-01-31 22:00+01:00');
            $task->addChild('b', ['é' => 1], delay: '5m', deadline: $deadline);
            $task->updateMeta('rows', 12);
            $task->progress(3, 10);
            $task->publish('order.shipped', ['order' => 7]);
            return [$task->step, $task->payload, $task->meta_data, $task->parent_id ?? 'root'];
        }
        """,
        {"n": 1},
    )

    assert run.result == ["run", {"n": 1}, {"rows": 12}, "root"]
    deadline = datetime(2041, 1, 31, 21, tzinfo=UTC)
    assert run.children == [
        {"model": "a", "payload": {}},
        {"model": "b", "payload": {"é": 1}, "delay": 300, "deadline": deadline},
    ]
    assert (run.meta_data, run.progress) == ({"rows": 12}, [(3, 10)])
    assert run.messages == [("order.shipped", {"order": 7})]


@pytest.mark.parametrize(
    ("methods", "result"),
    [
        ("function execute($payload) { return $payload['n']; }", 1),
        ("function execute(string $json) { return $json; }", '{"n":1}'),
        ("function execute(?object $payload) { return $payload->n; }", 1),
        ("function execute() { return false; }", False),
        ("function execute() { return NAN; }", None),
        ("function __invoke(array $payload) { ob_start(); return '007'; }", "007"),
    ],
)
def test_a_job_gets_the_payload_that_it_asks_for_and_returns_the_result(job, methods, result):
    assert job(methods, {"n": 1}).result == result


@pytest.mark.parametrize(
    ("body", "raised", "message"),
    [
        (r'throw new Queued\Fail("caf\xe9");', Fail, "^caf.$"),
        (r"throw new Queued\Snooze('10m');", Snooze, "10m"),
        (r"throw new Queued\Snooze('5m', limit: true);", Snooze, "5m"),
        (
            "throw new LogicException('out of paper');",
            CommandFailed,
            "LogicException: out of paper",
        ),
        ("return false;", CommandFailed, "Job::run returned false"),
        ("die('no connection');", CommandFailed, "no connection\nthe job ended the program"),
        ("ini_set('memory_limit', '8M'); str_repeat('x', 10 ** 8);", CommandFailed, "memory size"),
        ("$task->paylod;", CommandFailed, 'has no "paylod"'),
        ("$task->addChild('a', dealy: 1);", CommandFailed, 'line 1 .* did you mean "delay"'),
    ],
)
def test_how_a_job_fails(job, body, raised, message):
    with pytest.raises(raised, match=message):
        job(f"function run($task) {{ {body} }}")


def test_a_hook_that_the_class_lacks_is_skipped(job):
    assert job("function run() { return 1; }", step="child_tasks_completed").result is None


def test_a_plain_scripts_uncaught_exception_fails_the_trial_with_its_message(tmp_path):
    arguments = [require_program("php"), "-r", "throw new RuntimeException('out of paper');"]

    with pytest.raises(CommandFailed, match=r"exited with 255: .*RuntimeException: out of paper"):
        testing.run(Command(arguments, str(tmp_path)))
