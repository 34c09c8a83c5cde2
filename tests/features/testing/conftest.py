import pytest

from queued.services import registry


@pytest.fixture(autouse=True)
def no_services_yet(monkeypatch):
    monkeypatch.setattr(registry, "_declared", {})
