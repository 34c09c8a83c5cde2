"""What could never run is refused when it loads, with the cause and the remedy."""

import pytest

from queued import ConfigError
from tests.support.assertions import assert_clear_message

pytestmark = pytest.mark.any_database

PRELUDE = "from __future__ import annotations\nfrom queued import service\n"


def target(name, **settings):
    return {"services": {"label": {"target": f"services:{name}", **settings}}}


def hook(name):
    return {"hooks": {name: "services:hook"}}


REFUSED = {
    "syntax error": ("def broken(:", {}, ["services", "SyntaxError", "line 3"]),
    "raises on import": ("1 / 0", {}, ["ZeroDivisionError", "services.py, line 3"]),
    "exits on import": ("raise SystemExit(0)", {}, ["SystemExit"]),
    "missing module": ("", {"imports": ["shop.missing"]}, ["shop.missing"]),
    "a file for a module": ("", {"imports": ["services.py"]}, ['write "services"']),
    "missing target": ("", target("Absent"), ["label", "Absent"]),
    "no execute": ("class Idle: ...", target("Idle"), ["execute"]),
    "declared twice": (
        "@service('echo')\ndef duplicate(p): ...",
        {},
        ["probes:echo", "services:duplicate"],
    ),
    "no id": ("@service\ndef label(payload): ...", {}, ['@service("shop.label")']),
    "bad duration": ("@service('a', timeout='soon')\ndef a(p): ...", {}, ["timeout", "soon"]),
    "bad limit of trials": ("@service('a', max_executions=False)\ndef a(p): ...", {}, ["whole"]),
    "misspelt section": ("", {"services": {"ecko": {"timeout": 1}}}, ['did you mean "echo"']),
    "generator": ("def f(payload): yield", target("f"), ["generator"]),
    "two arguments": ("def f(to, subject): ...", target("f"), ["subject", "whole payload"]),
    "keywords for a payload": ("def f(**order): ...", target("f"), ["not passed as keywords"]),
    "a number for a payload": ("def f(order: int): ...", target("f"), ['"order"', "never int"]),
    "a list for a payload": ("def f(ids: list[int]): ...", target("f"), ["never list"]),
    "unknown type": ("def f(payload: Notice): ...", target("f"), ["Notice", "TYPE_CHECKING"]),
    "unknown arg": ("def f(payload): ...", target("f", args={"key": 1}), ["key"]),
    "missing arg": (
        "class C:\n def __init__(self, key): ...\n def execute(self, payload): ...",
        target("C"),
        ["key", 'args in [services."label"]'],
    ),
    "execute with two arguments": (
        "class C:\n def execute(self, to, subject): ...",
        target("C"),
        ["subject", "execute(self, payload)"],
    ),
    "run without a task": ("class C:\n def run(self): ...", target("C"), ["run(self, task)"]),
    "cleanup without a task": (
        "class C:\n def run(self, task): ...\n def cleanup(self): ...",
        target("C"),
        ["cleanup(self, task)"],
    ),
    "missing hook": ("", hook("worker_stop"), ["worker_stop", "services:hook"]),
    "hook that raises": ("def hook(): 1 / 0", hook("worker_start"), ["worker_start", "Zero"]),
    "hook that is no function": ("hook = 1", hook("worker_start"), ["not a function"]),
    "bare generator": ("def hook(task): yield", hook("around_task"), ["contextmanager"]),
    "hook without a task": ("def hook(): ...", hook("around_task"), ["around_task(task)"]),
}


@pytest.mark.parametrize(("source", "settings", "words"), REFUSED.values(), ids=REFUSED)
def test_the_message_names_the_cause(project, load, source, settings, words):
    project.add_services(PRELUDE + source)
    project.configure(**settings)

    with pytest.raises(ConfigError) as refusal:
        load()

    assert [word for word in words if word not in str(refusal.value)] == [], refusal.value


@pytest.mark.parametrize(
    "settings",
    [
        {"imports": ["email"]},
        {"services": {"send": {"target": "email:send"}}},
        {"hooks": {"worker_start": "email:send"}},
    ],
    ids=["imports", "target", "hook"],
)
def test_a_module_that_the_standard_library_hides_is_named(project, load, settings):
    project.write("email.py", "def send(payload=None): ...")
    project.configure(**settings)

    with pytest.raises(ConfigError, match="from the standard library"):
        load()


ACCEPTED = {
    "no payload": "def it(): ...",
    "keyword payload": "def it(*, payload): ...",
    "optional arguments": "def it(payload, dry_run=False): ...",
    "static execute": "class it:\n @staticmethod\n def execute(payload): ...",
    "class execute": "class it:\n @classmethod\n def execute(cls, payload): ...",
    "instance": "class C:\n def execute(self, payload): ...\nit = C()",
    "callable instance": "class C:\n def __call__(self, payload: C | dict): ...\nit = C()",
    "partial": "import functools\ndef f(n, payload: dict): ...\nit = functools.partial(f, 1)",
    "a type for checkers only": "def it(payload: dict[str, Any]) -> Receipt: ...",
}


@pytest.mark.parametrize("source", ACCEPTED.values(), ids=ACCEPTED)
def test_any_callable_shape_loads(project, load, source):
    project.add_services(PRELUDE + source)
    project.configure(**target("it"))

    assert "label" in load().services


def test_the_command_exits_78_without_a_traceback(project):
    project.add_services("import shop.missing")

    assert_clear_message(project.run("services", exit_code=78), "services.py, line 1", "shop")
