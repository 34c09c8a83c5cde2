"""What `add --file` stores."""

import sys

import pytest

from tests.support import manual
from tests.support.assertions import assert_clear_message

ADD = ("add", "echo", "--no-check", "--file")


def lines(count):
    return "".join(f'{{"n": {n}, "pad": "{"x" * 400}"}}\n' for n in range(count))


def test_each_row_becomes_a_task_in_order_with_the_options(project, queue):
    project.write("orders.csv", "order\n007\n008\n")

    done = project.invoke(*ADD, "orders.csv", "--category=mail", "--priority=2", "--delay=1h")

    assert done.stdout == "Added 2 tasks.\n"
    assert [(t.payload, t.run_category, t.priority, bool(t.run_at)) for t in queue.list()] == [
        ({"order": "007"}, "mail", 2, True),
        ({"order": "008"}, "mail", 2, True),
    ]
    assert project.report(*ADD, "orders.csv") == {"added": 2}


def test_a_bad_last_line_leaves_no_task(project, queue):
    done = project.invoke(*ADD, "-", input=lines(4500) + "{", exit_code=2)

    assert_clear_message(done, "line 4501")
    assert queue.count() == 0


@pytest.mark.any_database
def test_memory_does_not_grow_with_the_file(project):
    project.invoke("db", "upgrade")
    project.write(
        "peak.py",
        """
        import resource, sys
        from queued.cli import main

        for name in ("small.jsonl", "large.jsonl"):
            main([*sys.argv[1:], name], standalone_mode=False)
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=sys.stderr)
        """,
    )
    project.write("small.jsonl", lines(6000))
    project.write("large.jsonl", lines(50_000))

    # Through a shell that forks: a process starts with the peak of the one that it replaces.
    script = '"$0" "$@"; exit $?'
    process = project.spawn("-c", script, sys.executable, "peak.py", *ADD, program="sh")

    assert process.wait() == 0, process.stderr
    small, large = map(int, process.stderr.split())
    assert large < small * 1.15


@pytest.mark.any_database
@pytest.mark.parametrize("file", ["orders.jsonl", "-"])
def test_a_terminal_gets_a_progress_bar(project, queue, on_terminal, file):
    project.write("orders.jsonl", lines(20))

    sent = on_terminal(*ADD, file, input=lines(20) if file == "-" else None)

    assert "Adding" in sent
    assert queue.count() == 20


@pytest.mark.any_database
def test_the_manuals_examples_run(project):
    project.configure(imports=None)
    project.write("orders.csv", manual.blocks("files.md", language="csv")[0].text)

    for block in manual.blocks("files.md", language="console"):
        manual.run_console(project, block)

    assert project.queue.count() == 5
