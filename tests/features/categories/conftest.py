"""The tests of a module share a running processor, and each keeps to its own categories.

A module's `SETTINGS` go into the configuration and its `SERVICES` into a module of services.
`PROCESSORS = 2` starts a second processor.
"""

import pytest


@pytest.fixture(scope="module")
def project(module_project, request):
    module_project.configure(defaults={"backoff": "1h"})
    module_project.configure(**getattr(request.module, "SETTINGS", {}))
    module_project.add_services(getattr(request.module, "SERVICES", ""))
    names = [f"p{n}" for n in range(getattr(request.module, "PROCESSORS", 1))]
    for processor in [module_project.spawn("processor", "--name", name) for name in names]:
        processor.wait_for_log("processor started")
    return module_project


@pytest.fixture
def let_others_run(queue):
    """Returns once the processor has had every chance to start what was added before."""

    def run_two_tasks():
        for _ in range(2):
            queue.wait(queue.add("echo", run_category="bystander"), timeout=30)

    return run_two_tasks


@pytest.fixture
def cause(queue):
    """Why a task waits, and for which other task."""

    def waiting_for(task_id):
        found = queue.details(task_id).waiting_for
        return found and (found.reason, found.task_id)

    return waiting_for
