"""[hooks] in a real worker."""

import pytest

pytestmark = pytest.mark.any_database

BOOT = """
    import contextlib
    from pathlib import Path

    def say(*words):
        with Path(__file__).with_name("said").open("a") as file:
            print(*words, file=file)

    {prefix}def start():
        say("start")

    {prefix}def stop():
        say("stop")

    @contextlib.{manager}
    {prefix}def around(task):
        say("enter", task.model, task.step)
        try:
            yield
        except ValueError as error:
            say("saw", error)
        say("exit")
"""

SERVICES = """
    from boot import say
    from queued import service

    say("import")

    @service("import")
    class Import:
        def run(self, task):
            say("run")

        def cleanup(self, task):
            say("cleanup")
"""


@pytest.mark.parametrize(
    ("prefix", "manager"),
    [("", "contextmanager"), ("async ", "asynccontextmanager")],
    ids=["sync", "async"],
)
def test_hooks_enclose_the_workers_life_and_each_step(project, queue, prefix, manager):
    project.write("boot.py", BOOT.format(prefix=prefix, manager=manager))
    project.add_services(SERVICES)
    project.configure(
        processor={"workers": 1},
        hooks={
            "worker_start": "boot:start",
            "worker_stop": "boot:stop",
            "around_task": "boot:around",
        },
    )
    queue.add("import")
    failing = queue.add("fail")

    project.drain()

    assert (project.path / "said").read_text().splitlines() == [
        *["start", "import"],
        *["enter import run", "run", "exit"],
        *["enter import cleanup", "cleanup", "exit"],
        *["enter fail run", "saw out of paper", "exit"],
        "stop",
    ]
    assert queue.get(failing).error_type == "ValueError"
