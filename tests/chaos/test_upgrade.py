"""A short run that starts on the release, and upgrades from it under load and faults."""

import pytest

from tests.chaos.checker import violations
from tests.chaos.evidence import Timeline
from tests.chaos.run import Options, run
from tests.chaos.summary import summary

# The release does not run on MariaDB.
pytestmark = [pytest.mark.timeout(300), pytest.mark.without_mariadb]

SHORT = {"seed": 1, "faults": 12, "tasks": 600, "processors": 2, "producers": 2, "lease": 2.0}


def test_every_promise_holds_through_an_upgrade(module_database, tmp_path):
    evidence = run(Options(database=module_database, upgrade=True, **SHORT), tmp_path)
    timeline = Timeline(evidence)

    found = violations(timeline)

    assert not found, summary(timeline, found)
    assert 0 < evidence.faults_in_upgrade < evidence.faults.total()
    assert any(start.processor in evidence.released_processors for start in timeline.starts)
    assert any(start.is_shared for start in timeline.starts)
    assert "UnknownService" not in {failure.error_type for failure in evidence.history}
    assert timeline.process_events and timeline.debounced and evidence.ticks
