"""Services that cannot load are named, with exit code 78."""

import pytest

pytestmark = pytest.mark.sqlite_only

TWIN = """
    from queued import service

    @service("echo")
    def another_echo(payload): ...
"""


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        ("def broken(:", {}, ["services", "SyntaxError"]),
        ("", {"imports": ["shop.missing"]}, ["shop.missing"]),
        ("", {"services": {"label": {"target": "services:Absent"}}}, ["label", "Absent"]),
        ("class Idle: ...", {"services": {"idle": {"target": "services:Idle"}}}, ["execute"]),
        (TWIN, {}, ["echo"]),
    ],
    ids=["syntax error", "missing module", "missing target", "no execute", "declared twice"],
)
def test_the_message_names_the_cause(project, source, settings, words):
    project.add_services(source)
    project.configure(**settings)

    done = project.run("services", exit_code=78)

    assert done.stdout == ""
    assert [word for word in words if word not in done.stderr] == []
