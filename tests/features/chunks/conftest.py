import pytest

from queued import testing


@pytest.fixture
def drain(project, no_services_yet):
    """Run the queue in this process, with the services that the test has declared."""

    def drain(**options):
        with project._forgetting_imports():
            return testing.drain(project.queue, raise_errors=False, **options)

    return drain
