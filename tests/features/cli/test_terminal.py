"""How output looks on a terminal and in a pipe."""

import json
import re
import signal
import subprocess

import pytest

from tests.support.project import QUEUE
from tests.support.waiting import wait_until

pytestmark = pytest.mark.any_database

HOSTILE = "a\x1b]0;title\x07\x9b2J\r\x7f\u202e[red]:smile:"
LONG = "the carrier refused the label " * 5


def fail_all(project, error):
    project.sql("UPDATE queue SET status = 'Error', error_type = 'E', error = :e", e=error)


def test_control_characters_in_a_task_are_never_printed_raw(project, queue):
    queue.add(HOSTILE, {HOSTILE: HOSTILE}, run_category=HOSTILE, unique_key=HOSTILE)
    fail_all(project, HOSTILE)

    for command in ["list"], ["show", 1], ["errors"], ["status"], ["pause", HOSTILE], ["status"]:
        for form in [], ["--json"]:
            printed = project.invoke(*command, *form).output_bytes.decode()
            assert printed.replace("\n", "").isprintable(), command
            assert "]0;title" in printed
            assert "[red]:smile:" in printed


def test_a_table_fits_a_terminal_but_is_whole_and_plain_in_a_pipe(project, queue, on_terminal):
    queue.add("marketplace.orders.import", run_category="marketplace:europe:orders")
    project.sql("UPDATE queue SET id = 123456789012")
    fail_all(project, LONG)

    sent, piped = on_terminal("list", columns=80), project.invoke("list").stdout

    lines = re.sub(r"\x1b\[[\d;]*m", "", sent).splitlines()
    assert "\x1b[31m" in sent
    assert len(lines) == 2
    assert max(map(len, lines)) <= 80
    assert lines[1].split()[:2] == ["123456789012", "Error"]
    assert LONG.strip() + "\n" in piped


def test_status_keeps_names_and_states_whole_on_a_narrow_terminal(project, queue, on_terminal):
    queue.add("echo", run_category="marketplace:europe")
    queue.pause("marketplace:europe")

    sent = on_terminal("status", columns=72)

    assert "…" not in sent
    assert re.search(r"marketplace:europe .*paused", sent)


def test_json_on_a_terminal_has_letters_but_no_control_characters(project, on_terminal):
    rows = "name\nZoë\n\x9b2J\n"

    sent = on_terminal("add", "a", "--no-check", "--dry-run", "--file", "-", input=rows)

    assert sent.splitlines()[:2] == ['{"name": "Zoë"}', '{"name": "\\u009b2J"}']


def test_thousands_of_categories_fold_into_a_line(project, queue):
    queue.add_many({"model": "echo", "run_category": f"order:{n}"} for n in range(1200))

    assert re.search(r"^order:\* \(1,200\) +1,200 ", project.invoke("status").stdout, re.M)
    assert len(project.report("status", "--no-fold")["categories"]) == 1200


def test_list_says_when_there_is_more(project, queue):
    queue.add_many({"model": "echo"} for _ in range(51))

    done = project.invoke("list", "--json")

    assert [task["id"] for task in json.loads(done.stdout)] == list(range(51, 1, -1))
    assert "--limit" in done.stderr
    assert len(project.report("list", "--limit", 0)) == 51


@pytest.mark.parametrize(("form", "sign"), [([], "mail"), (["--json"], '"Pending": 1')])
def test_watch_follows_the_queue_until_ctrl_c(project, queue, form, sign):
    queue.count()
    watcher = project.spawn("status", "--watch", "--interval", "100ms", *form)
    wait_until(lambda: watcher.stdout)

    queue.add("echo", run_category="mail")
    wait_until(lambda: sign in watcher.stdout)
    watcher.signal(signal.SIGINT)

    assert (watcher.wait(), watcher.stderr) == (0, "")


def test_an_ascii_locale_and_a_closed_pipe_cause_no_traceback(project, queue):
    queue.add_many({"model": "café", "payload": {"city": "東京" * 90}} for _ in range(200))
    env = project.env | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    done = subprocess.run(
        ["sh", "-c", '"$0" list --limit 0 | head -2', QUEUE],
        cwd=project.path,
        env=env,
        capture_output=True,
    )

    assert (done.stderr, done.stdout.count(b"caf")) == (b"", 1)
