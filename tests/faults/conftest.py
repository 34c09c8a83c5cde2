"""Unless a test shortens them, leases and backoffs outlast it: waiting for either fails it."""

import pytest

from tests.support.proxy import Proxy

SERVICES = """
    from probes import note, pass_gate
    from queued import current_task, service

    @service("gated")
    def gated(payload):
        "Each trial waits at a gate of its own, and returns its number."
        trial = current_task().number_of_trials
        note("start")
        pass_gate(f"trial-{trial}")
        note("end")
        return trial
"""


@pytest.fixture
def project(project):
    project.add_services(SERVICES, module="gated")
    project.configure(processor={"lease": "${LEASE:-1h}"}, defaults={"backoff": "1h"})
    return project


@pytest.fixture
def proxy(database_url):
    with Proxy(database_url) as proxy:
        yield proxy
