"""`--help`, completion, and the reference pages that are made from the code."""

import shlex
import subprocess
import sys

import click
import pytest

from queued.cli import main
from tests.features.cli import references
from tests.support.assertions import assert_clear_message
from tests.support.programs import SCRIPTS

pytestmark = pytest.mark.any_database

COMMANDS = dict(references.commands())
WITHOUT_A_REPORT = {"queue", "queue processor", "queue web", "queue lock", "queue db", "queue php"}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_that_it_accepts(name, project):
    shown = project.invoke(*name.split()[1:], "--help").stdout
    examples = [line.strip() for line in shown.splitlines() if line.startswith(f"    {name}")]

    assert examples
    for example in examples:
        command, args = main, shlex.split(example.partition(" > ")[0])[1:]
        while isinstance(command, click.Group):
            command = command.get_command(None, args.pop(0))
        command.make_context(name, args)


def test_every_command_that_reports_takes_json():
    lacking = {
        name for name, c in COMMANDS.items() if not any("--json" in p.opts for p in c.params)
    }

    assert lacking == WITHOUT_A_REPORT


def test_help_loads_no_library_but_click():
    script = "import sys, queued.cli; queued.cli.main(['--help'], standalone_mode=False)"
    script += "; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1]

    assert "queued.cli.health" in loaded.split()
    assert not {"sqlalchemy", "pydantic", "rich", "structlog", "filelock"} & set(loaded.split())


def test_a_misspelt_command_gets_the_near_match(project):
    assert_clear_message(project.invoke("stauts", exit_code=2), '"status"')


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("re", ["retry", "resume", "reload"]),
        ("list --status p", ["Pending", "Processing"]),
        ("add ec", ["echo"]),
        ("pause o", ["order:*"]),
        ("--config absent.toml add ec", []),
    ],
)
def test_completion_offers_names_and_opens_no_database(project, tmp_path, typed, offered):
    project.configure(categories={"order:*": {"on_error": "hold"}})
    words = f"queue {typed}"
    env = {"_QUEUE_COMPLETE": "bash_complete", "COMP_WORDS": words}

    done = project.invoke(env=env | {"COMP_CWORD": str(words.count(" "))})

    assert done.stdout.split() == [f"plain,{word}" for word in offered]
    assert list(tmp_path.rglob("*.db")) == []


def test_the_documented_line_sets_up_completion_in_bash(project):
    script = 'eval "$(_QUEUE_COMPLETE=bash_source queue)"'
    assert script in project.invoke("--help").stdout
    script += '; COMP_WORDS=(queue doc); COMP_CWORD=1; _queue_completion queue; echo "$COMPREPLY"'
    path = {"PATH": f"{SCRIPTS}:{project.env['PATH']}"}

    shell = project.spawn("-c", script, program="bash", env=path)

    assert (shell.wait(), shell.stdout) == (0, "doctor\n")


@pytest.mark.parametrize("page", references.PAGES, ids=lambda page: page.name)
def test_the_reference_is_that_of_the_code(page):
    assert page.read_text() == references.renewed(page), (
        "run: python -m tests.features.cli.references"
    )
