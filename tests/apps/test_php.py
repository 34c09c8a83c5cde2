"""examples/php: PDO adds the task, and a PHP script runs it."""

import pytest
from sqlalchemy import make_url

from queued import testing
from queued.services.command import Command, CommandFailed
from tests.support.manual import blocks, run_console
from tests.support.programs import require_program

OLD_TABLE = """
    CREATE TABLE queue (
        id {id} PRIMARY KEY, task_worker_class TEXT, queue_group TEXT, payload TEXT, status TEXT
    )
"""
OLD_ROWS = """
    INSERT INTO queue VALUES
    (3, 'echo', NULL, '{"n": 3}', 'Pending'), (1, 'echo', NULL, '[]', 'Pending'),
    (2, 'echo', 'import', '{"n": 2}', 'Complete'), (4, 'fail', 'import', '{"times": 1}', 'Pending')
"""


def test_an_order_gets_its_label_and_a_refused_one_leaves_no_task(example, database):
    php, project = require_program("php"), example("php")
    if database == "postgresql":
        url = make_url(project.database_url)
        dsn = f"pgsql:host={url.host};port={url.port};dbname={url.database};user={url.username}"
        project.env["PDO_DSN"] = dsn

    run_console(project, blocks("php.md", "Run the example")[0])

    assert project.spawn("place_order.php", program=php).wait() == 2
    [task] = project.report("list")
    label = f"labels/{task['payload']['reference']}.pdf"
    assert task["model"] == r"App\Service\Label"
    assert task["result"] == {"file": label, "text": "Théière", "trial": 1}


def test_an_uncaught_exception_fails_the_trial_with_its_message(tmp_path):
    arguments = [require_program("php"), "-r", "throw new RuntimeException('out of paper');"]

    with pytest.raises(CommandFailed, match=r"exited with 255: .*RuntimeException: out of paper"):
        testing.run(Command(arguments, str(tmp_path)))


def test_an_old_tables_tasks_move_over_in_order_and_can_be_replayed(project, database):
    rename, copy, replay = (block.text for block in blocks("from-php-queues.md", language="sql"))
    project.configure(defaults={"max_executions": 1})
    project.sql(OLD_TABLE.format(id="SERIAL" if database == "postgresql" else "INTEGER"))
    project.sql(OLD_ROWS)

    project.sql(rename)
    project.invoke("db", "upgrade")
    project.sql(copy)
    project.start("--action=runQueues")

    project.wait_for(3, "Error")
    assert [project.wait_for(task_id, "Complete").result for task_id in (1, 2)] == [{}, {"n": 3}]
    project.sql(replay)
    assert project.wait_for(3, "Complete").run_category == "import"
