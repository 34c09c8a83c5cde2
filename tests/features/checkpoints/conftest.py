from pathlib import Path

import pytest

from queued import service, testing

SERVICES = Path(__file__).with_name("services.py")


def set_up(project):
    project.add_services(SERVICES.read_text())
    project.configure(
        processor={"shared_workers": 1, "lease": "${LEASE:-1h}"}, defaults={"backoff": 0}
    )
    return project


@pytest.fixture
def project(project):
    return set_up(project)


@pytest.fixture(scope="module")
def running(module_project):
    """A project whose processor serves all tests of a module."""
    set_up(module_project).start()
    return module_project


@pytest.fixture
def finish(project):
    """Run a function as a task until nothing can start, and return the task."""

    def finish(function, **options):
        task_id = project.queue.add(service("flow")(function), **options)
        with project._forgetting_imports():
            testing.drain(project.queue, raise_errors=False)
        return project.queue.get(task_id)

    return finish
