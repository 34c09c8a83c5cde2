import pytest


@pytest.fixture(autouse=True)
def no_services_yet(no_services_yet):
    """Give the fixture to every test in this folder."""
