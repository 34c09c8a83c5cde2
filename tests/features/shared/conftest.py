from pathlib import Path

import pytest


@pytest.fixture
def project(project):
    project.add_services(Path(__file__).with_name("services.py").read_text())
    project.configure(processor={"shared_workers": 1}, defaults={"backoff": 0})
    return project
