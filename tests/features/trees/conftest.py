import pytest

from queued import Queue
from tests.features.trees.forest import SCRIPTED, Forest


@pytest.fixture(scope="module")
def running_project(module_project):
    module_project.add_services(SCRIPTED, module="scripted")
    module_project.configure(
        defaults={"backoff": 0},
        categories={
            "wide:*": {"concurrency": 3},
            "held:*": {"on_error": "hold"},
            "patient:*": {"backoff": "1h", "on_error": "continue"},
        },
    )
    module_project.start()
    return module_project


@pytest.fixture
def forest(running_project, request):
    """Trees that the module's one daemon runs."""
    return Forest(running_project, request.node.name)


@pytest.fixture
def own_forest(project):
    """Trees in a project of their own, where no daemon runs yet."""
    project.add_services(SCRIPTED, module="scripted")
    project.configure(defaults={"backoff": 0})
    return Forest(project, "trees")


@pytest.fixture
def local_queue(project, no_services_yet):
    """A client for tests that run tasks in this process, with services that they declare."""
    project.configure(imports=[], defaults={"backoff": "1h"})
    queue = Queue.from_config(project.config_file)
    yield queue
    queue.close()
