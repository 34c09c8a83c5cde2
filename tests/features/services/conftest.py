import pytest

from queued.config import load_config
from queued.services import registry


@pytest.fixture
def load(project, no_services_yet):
    """Loads the project's services in this process, as a worker would, and forgets them after."""

    def load():
        with project._forgetting_imports():
            sources = load_config(project.config_file).service_sources()
            return registry.Registry(sources)

    return load
