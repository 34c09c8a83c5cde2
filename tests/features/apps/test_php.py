"""queued.php, examples/php and the manual's way in from a PHP queue, with the real `php`."""

import json
import time
from datetime import UTC, datetime
from functools import partial

import pytest
from sqlalchemy import make_url

from queued import Fail, Snooze, TaskFailed, testing
from queued.domain.task import PUBLIC_COLUMNS
from queued.payloads.exact_numbers import ExactFloat
from queued.services.commands.lines import CommandFailed
from queued.services.commands.program import Command
from tests.support.manual import blocks, run_console, stale_excerpts
from tests.support.old_tables import create_flat_table, create_tree_table
from tests.support.php import LIBRARY, dsn, php_arguments, run_producer
from tests.support.programs import require_program
from tests.support.waiting import wait_until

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


@pytest.fixture
def produce(project):
    return partial(run_producer, project)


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

    run_console(project, blocks("php.md", "A process for each step", "console")[0])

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

    for block in blocks("php-moving.md"):
        if block.file:
            project.write(block.file, block.text)
        elif block.language == "console":
            run_console(project, block)

    project.drain("--action=runQueues")
    results = sorted((task["id"], task["result"]) for task in project.report("list"))
    assert [result for _, result in results] == [f"labels/{n}.pdf" for n in (7, 8, 9)]
    assert "2 in tasks" in project.invoke("show", results[0][0]).stdout
    assert project.report("show", results[-1][0])["old_id"] is None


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


@pytest.mark.parametrize("where", ["worker", "this process"])
def test_without_steps_the_import_and_the_tasks_say_why_no_hook_can_run(project, where):
    project.write("job.php", OLD_WORKER)
    service = {"command": [require_program("php"), "job.php"]}
    project.configure(services={"Import": service})
    rows = [
        {"status": "processing", "executed": 1, "queue_group": "half run"},
        {"parent_id": 1, "status": "done", "executed": 1},
        {"queue_group": "new", "meta_data": '{"file": "a.xml"}'},
    ]
    create_tree_table(project, [row | {"task_worker_class": "Import"} for row in rows])

    def drain():
        project.drain() if where == "worker" else testing.drain(project.queue, raise_errors=False)
        return [project.queue.get(task_id) for task_id in (1, 3)]

    said = project.invoke("db", "import", "tasks").stderr

    assert f"will fail: Import. Give each steps = {json.dumps(HOOKS)}" in said
    for _ in "as imported", "retried with no change":
        for task in drain():
            assert (task.status, task.final, task.error_type) == ("Error", True, "MissingSteps")
            assert f"add steps = {json.dumps(HOOKS)} to [services.'Import']" in task.error
        project.invoke("retry", 1, 3)
    project.configure(services={"Import": service | {"steps": HOOKS}})
    project.drain()
    assert [project.queue.get(task_id).result[0] for task_id in (1, 3)] == ["half run", "new"]
    assert {file.name for file in project.path.glob("cleaned-*")} == {"cleaned-1", "cleaned-3"}


def test_an_imported_job_runs_again_until_it_returns_true(project):
    poll = "return [null, 0, true][$task->number_of_trials - 1];"
    project.write("job.php", OLD_WORKER.replace("return true;", poll))
    command = [require_program("php"), "job.php"]
    project.configure(services={"Import": {"command": command, "steps": HOOKS}})
    row = {"task_worker_class": "Import", "meta_data": '{"file": "a.xml"}'}
    create_tree_table(project, [row, row | {"max_executions": 2}])

    project.invoke("db", "import", "tasks")
    done, spent = testing.drain(project.queue, raise_errors=False)

    assert (done.status, done.number_of_trials) == ("Complete", 3)
    assert (spent.status, spent.number_of_trials, spent.error_type) == ("Error", 2, "ReturnedFalse")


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


@pytest.mark.also_on_mysql
def test_each_model_has_its_own_keys(produce, queue):
    debounced = queue.add("echo", unique_key="k", debounce="1h")

    held, first, second, *again = produce("""
        foreach (['echo', 'é', 'Echo', 'é', 'Echo'] as $model) {
            $said[] = $queue->add($model, unique_key: 'k');
        }
    """)

    assert debounced == held < first < second
    assert again == [first, second]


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


@pytest.mark.also_on_mysql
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


LOSSY = {
    "new class { public $a = 1; private $total = 5; }": "property $total is not public",
    "new Child()": "property $id is not public",
    "[[new class { protected $total = 5; }]]": "[v][0][0] is a",
    "fn () => 1": "is a Closure",
    "(fn () => yield 1)()": "is a Generator",
    "new SplQueue()": "is a SplQueue",
    "new class extends ArrayObject { public $a = 1; }": "content would be lost",
    "new Exception('a')": "content would be lost",
    "new Wrapper(new Child())": "property $id is not public",
    "new Wrapper(null)": "contains itself",
    "(function () { $a = new stdClass(); return $a->a = $a; })()": "contains itself",
    "array_reduce(range(1, 101), fn ($inner) => [$inner])": "deeper than the limit",
    "STDIN": "[v] is a resource",
    "-INF": "[v] is NAN or INF",
    r'"caf\xe9"': "[v] is not UTF-8",
    r'["caf\xe9" => 1]': "Malformed UTF-8",
    "str_repeat('x', 9_000_000)": "limit of 8 MiB",
}
LOSSY_CLASSES = """
    class Entity { private $id = 7; }
    class Child extends Entity {}
    class Wrapper implements JsonSerializable {
        function __construct(private $inner) {}
        function jsonSerialize(): mixed { return $this->inner ?? new self(null); }
    }
"""


def refusals(call):
    """PHP code that makes the call with each lossy `$value`, and has the messages in `$said`."""
    return f"""
        foreach ([{", ".join(LOSSY)}] as $value) {{
            try {{
                {call};
                $said[] = 'accepted';
            }} catch (InvalidArgumentException $error) {{
                $said[] = $error->getMessage();
            }}
        }}
    """


@pytest.mark.any_database
@pytest.mark.parametrize("argument", ["payload", "meta_data"])
def test_add_refuses_a_value_that_would_lose_anything(produce, queue, argument):
    said = produce(LOSSY_CLASSES + refusals(f"$queue->add('echo', {argument}: ['v' => $value])"))

    for cause, message in zip(LOSSY.values(), said, strict=True):
        assert cause in message
    assert list(queue.list()) == []


@pytest.mark.parametrize(
    "call",
    [
        "addChild('a', ['v' => $value])",
        "addChild('a', meta_data: ['v' => $value])",
        "updateMeta('k', ['v' => $value])",
        "publish('k', ['v' => $value])",
    ],
)
def test_a_job_cannot_pass_on_a_value_that_would_lose_anything(job, call):
    body = f"{LOSSY_CLASSES} {refusals(f'$task->{call}')} return $said;"

    run = job(f"function run($task) {{ return body($task); }} }} function body($task) {{ {body}")

    for cause, message in zip(LOSSY.values(), run.result, strict=True):
        assert cause in message
    assert (run.children, run.meta_data, run.messages) == ([], {}, [])


@pytest.mark.also_on_mysql
def test_a_job_receives_what_was_added(produce, project):
    value = r"""[
        'floats' => [0.1 + 0.2, 1.0, -0.0, 1e300, 5e-324, 2 ** -44], 'most' => PHP_INT_MAX,
        'least' => PHP_INT_MIN, 'text' => "\0 \\\" 1.0000000000000000000001 é🙂", 'empty' => [],
        'sparse' => [2 => 'a', 0 => 'b'], "\0key" => null, '' => false,
        'deep' => array_reduce(range(1, 99), fn ($inner) => [$inner]),
    ]"""
    check = f"Queued\\run(fn ($payload) => serialize($payload) === serialize({value}));"
    project.configure(services={"check": {"command": php_arguments(check)}})

    produce(f"ini_set('serialize_precision', '6'); $said = $queue->add('check', {value});")

    assert [task.result for task in testing.drain(project.queue)] == [True]


@pytest.mark.any_database
def test_an_object_that_shows_all_that_it_holds_is_stored(produce, queue):
    task_id = produce("""
        class Money implements JsonSerializable {
            private $cents = 1990;
            function jsonSerialize(): mixed { return $this->cents; }
        }
        class Order { public $total; public $lines; public $at; }
        $order = new Order();
        [$order->total, $order->lines] = [new Money(), [new stdClass(), new ArrayObject([1])]];
        $order->at = new DateTimeImmutable('2041-01-31 22:00 UTC');
        $said = $queue->add('echo', $order, meta_data: $order->at);
    """)

    at = {"date": "2041-01-31 22:00:00.000000", "timezone_type": 3, "timezone": "UTC"}
    assert queue.get(task_id).payload == {"total": 1990, "lines": [{}, {"0": 1}], "at": at}
    assert queue.get(task_id).meta_data == at


def test_a_number_that_php_would_round_reaches_a_job_as_text(job):
    rounded = ["99999999999999.99", "-0.12345678901234567890", "9223372036854775808"]
    kept = ["19.90", "0.10000000000000001", "1.50000000000000000000"]
    numbers = json.loads(f"[{', '.join(rounded + kept)}]", parse_float=ExactFloat)

    run = job("function execute($payload) { return $payload['n']; }", {"n": numbers})

    assert run.result == [*rounded, 19.9, 0.1, 1.5]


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
        ("function execute() { file_put_contents('php://stdout', 1); return 5; }", 5),
        ("function execute() { fwrite(STDOUT, 'log'); return ['total' => 5]; }", {"total": 5}),
        ("function execute() { fwrite(STDOUT, 'log'); }", None),
        ("function __invoke(array $payload) { ob_start(); return '007'; }", "007"),
    ],
)
def test_a_job_gets_the_payload_that_it_asks_for_and_returns_the_result(job, methods, result):
    assert job(methods, {"n": 1}).result == result


@pytest.mark.parametrize("value", ["NAN", "STDIN", "new class { private $total = 5; }"])
def test_a_result_that_would_lose_anything_is_a_success_without_one(job, value):
    done = job(f"function execute() {{ return {value}; }}")

    with pytest.raises(TaskFailed, match="is Complete, but has no result: UnstorableResult"):
        assert done.result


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
        ("$task->addChild('a', dealy: 1);", CommandFailed, 'line 2 .* did you mean "delay"'),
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


@pytest.mark.also_on_mysql
def test_get_gives_what_python_reads(project, produce):
    options = {"run_category": "é😀", "timeout": 1.5, "deadline": "2099-01-02T03:04:05.25Z"}
    task_id = project.queue.add("echo", {"name": "Théière 😀", "big": 10**20}, **options)
    project.drain()

    task, missing = produce(f"$said = [$queue->get({task_id}), $queue->get(999)];")

    stored = project.queue.get(task_id)
    assert missing is None and task.keys() == set(PUBLIC_COLUMNS)
    assert task.pop("payload") == {"name": "Théière 😀", "big": str(10**20)}
    assert task.pop("meta_data") == []
    for name, value in task.items():
        expected = getattr(stored, name)
        if isinstance(expected, datetime):
            assert datetime.fromisoformat(value).timestamp() == pytest.approx(
                expected.timestamp(), abs=0.001
            )
        elif name != "result":
            assert value == expected, name


@pytest.mark.also_on_mysql
def test_a_signal_is_sent_once_and_within_the_transaction(project, produce):
    said = produce(
        """
        $pdo->beginTransaction(); $queue->signal('é:1', 'lost'); $pdo->rollBack();
        $pdo->beginTransaction();
        $said = [$queue->signal('é:1', ['kg' => 2]), $queue->signal('é:1', 3), $queue->signal('b')];
        $pdo->commit();
        """
    )

    assert said == [True, False, True]
    rows = project.sql("SELECT name, value FROM queue_signals ORDER BY id")
    assert [tuple(row) for row in rows] == [("é:1", '{"kg":2}'), ("b", "null")]


@pytest.mark.also_on_mysql
def test_unique_for_holds_a_key_after_its_task_has_ended(project, produce):
    add = """$said = [
        $queue->add('echo', unique_key: 'held', unique_for: 3600),
        $queue->add('echo', unique_key: 'free'),
    ];"""
    held, free = produce(add)
    project.drain()

    again = produce(add)

    assert again[0] == held and again[1] != free


@pytest.mark.every_database
def test_the_size_limit_counts_the_bytes_that_python_counts(project, produce):
    task_id = produce("$said = $queue->add('echo', ['s' => str_repeat('я', 4_000_000)]);")

    assert project.queue.get(task_id).payload == {"s": "я" * 4_000_000}


@pytest.mark.mariadb_only
def test_an_add_makes_doctrine_replace_a_lost_connection(project, produce):
    said = produce(
        f"""
        require 'Doctrine/DBAL/autoload.php';
        $db = Doctrine\\DBAL\\DriverManager::getConnection(['url' => '{project.database_url}']);
        $queue = new Queued\\Queue($db);
        $pdo->exec('KILL ' . $db->fetchOne('SELECT CONNECTION_ID()'));
        try {{ $queue->add('lost'); }} catch (PDOException) {{ $said = $queue->add('kept'); }}
        """
    )

    assert [(task.id, task.model) for task in project.queue.list()] == [(said, "kept")]


def test_an_add_follows_a_reconnect_of_doctrine(project, produce):
    kept = produce(
        f"""
        require 'Doctrine/DBAL/autoload.php';
        $db = Doctrine\\DBAL\\DriverManager::getConnection(['url' => '{project.database_url}']);
        $queue = new Queued\\Queue($db);
        $said = $queue->add('kept');
        $db->close();
        $db->beginTransaction(); $queue->add('lost'); $queue->signal('lost'); $db->rollBack();
        """
    )

    assert [task.id for task in project.queue.list()] == [kept]
    assert not project.sql("SELECT id FROM queue_signals")
