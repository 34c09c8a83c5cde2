"""docs/python-api.md, table.md, categories.md and schedules.md say what the code does."""

import dataclasses
import inspect
import re
import sys

import pytest

import queued
from queued import Queue, QueuedError, TaskRecord
from queued.domain.new_task import TaskOptions
from queued.domain.selection import Filters
from queued.reports import timings, types
from queued.store.queries import wait_reason
from tests.support.manual import blocks, run_console, save_files
from tests.support.project import REPOSITORY, Project

ENGINE = """
import sqlalchemy
engine = sqlalchemy.create_engine("{url}")
"""


@pytest.fixture
def project(tmp_path, database_url):
    with Project(tmp_path / "project", database_url) as project:
        yield project


def rows(page, heading=None):
    """The tables' rows that begin with code: that code, and the rest of the row."""
    text = (REPOSITORY / "docs" / page).read_text()
    if heading:
        text = re.search(rf"^#+ {heading}\n(.*?)(?=^##|\Z)", text, re.M | re.S)[1]
    return dict(re.findall(r"^\| `([^`]+)`(.*)$", text, re.M))


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def test_every_method_is_listed_with_its_signature():
    names = {name for name in dir(Queue) if not name.startswith("_")} - {"config"}
    calls = {call("Queue", Queue), *(call(name, getattr(Queue, name)) for name in names)}

    assert {code for code in rows("python-api.md") if "(" in code} == calls


@pytest.mark.parametrize(("heading", "keywords"), [("Options", TaskOptions), ("Filters", Filters)])
def test_every_keyword_is_listed(heading, keywords):
    assert sorted(rows("python-api.md", heading)) == sorted(keywords.__annotations__)


def test_every_report_is_listed_with_its_attributes():
    reports = vars(types) | vars(timings)
    kinds = {name: kind for name, kind in reports.items() if dataclasses.is_dataclass(kind)}
    del kinds["TaskRecord"]

    listed = rows("python-api.md", "Reports")

    assert {name: re.findall(r"`(\w+)`", row) for name, row in listed.items()} == {
        name: [field.name for field in dataclasses.fields(kind)] for name, kind in kinds.items()
    }


def test_every_error_is_listed():
    exported = {name: getattr(queued, name) for name in queued.__all__}
    errors = {n for n, kind in exported.items() if QueuedError in getattr(kind, "__mro__", ())[1:]}

    assert set(rows("python-api.md", "Errors")) == errors


def test_every_column_is_listed_and_the_inputs_are_marked():
    listed = rows("table.md", "Columns")

    assert list(listed) == [field.name for field in dataclasses.fields(TaskRecord)]
    inputs = {"model", "payload", *TaskOptions.__annotations__} - {"delay", "unique_for"}
    inputs -= {"debounce", "debounce_max"}
    assert {name for name, row in listed.items() if "✎" in row} == inputs


def test_every_cause_of_waiting_is_listed():
    reasons = re.findall(r'(?:WaitingFor|_until)\(\s*"(\w+)"', inspect.getsource(wait_reason))

    assert reasons
    assert set(reasons) <= set(rows("runbook.md", "Why a task waits"))


@pytest.mark.any_database
def test_the_python_examples_run(project):
    project.sql("CREATE TABLE orders (id integer)")
    examples = [block.text for block in blocks("python-api.md", language="python")]
    project.write("examples.py", "\n".join([ENGINE.format(url=project.database_url), *examples]))

    script = project.spawn("examples.py", program=sys.executable)

    assert script.wait() == 0, script.stderr


def test_the_sql_examples_add_and_replay(project, queue):
    adding, replaying = (block.text for block in blocks("table.md", language="sql"))
    queue.count()
    with project.engine.begin() as connection:
        connection.exec_driver_sql(adding)
    project.sql("UPDATE queue SET status = 'Error'")

    project.sql(replaying)

    assert [(task.status, task.payload) for task in queue.list()] == [("Pending", {"order": 7})]


@pytest.mark.any_database
@pytest.mark.parametrize("page", ["categories.md", "schedules.md"])
def test_the_console_examples_run(project, page):
    save_files(project, page)

    for block in blocks(page, language="console"):
        run_console(project, block)
