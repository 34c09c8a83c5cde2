"""Only one module of the store sets a task's status."""

import ast

import pytest

from tests.support.project import REPOSITORY
from tests.support.syntax import parse

STORE = REPOSITORY / "queued" / "store"


def writes_status(source):
    """Whether a call that sets columns names `status`."""
    for call in (node for node in ast.walk(parse(source)) if isinstance(node, ast.Call)):
        if ast.unparse(call.func).rpartition(".")[2] in ("assign", "values", "ordered_values"):
            text = [ast.unparse(argument) for argument in call.args]
            if any(keyword.arg == "status" for keyword in call.keywords) or any(
                each.startswith("(q.status,") or "'status':" in each for each in text
            ):
                return True
    return False


@pytest.mark.parametrize(
    "source",
    [
        "assign(session, ids, status='Error')",
        "update(queue).values({'status': done})",
        "update(queue).ordered_values((q.status, done))",
    ],
)
def test_each_way_to_write_a_status_is_recognised(source):
    assert writes_status(source)


def test_only_the_transitions_write_a_status():
    writers = [file.name for file in STORE.rglob("*.py") if writes_status(file.read_text())]

    assert writers == ["transitions.py"]
