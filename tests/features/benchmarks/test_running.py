"""A long run of the benchmarks keeps what it has measured, whatever fails."""

import threading

import pytest

from benchmarks import soak, suite
from benchmarks.harness.contest import Contender, Standings, interleave
from benchmarks.harness.figures import Figure, Reading
from benchmarks.harness.scenario import scenario
from benchmarks.reporting.results import Results


def giving(name, value, then=lambda: None):
    @scenario(name, seconds=0)
    def measure(bench):
        yield Figure(name, "tasks/s", Reading("queued", value))
        then()

    return measure


def fail():
    raise OSError("no space left")


def rates(*values):
    remaining = iter(values)
    return lambda: {"rate": next(remaining)}


def values(results, names):
    return [figure.ours.value for figure in results.figures(names)]


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path / "results.json")


def test_a_failed_scenario_loses_nothing_and_can_be_run_again(results):
    names = ["first", "broken", "last", "unreached"]
    scenarios = [giving("first", 1), giving("broken", 2, then=fail), giving("last", 3)]

    suite.run_suite(scenarios, [], results, suite.Options())

    assert values(results, names) == [1, 2, 3]
    assert results.incomplete(names) == {
        "broken": "OSError('no space left')",
        "unreached": "not run",
    }

    suite.run_suite([giving("broken", 20)], [], results, suite.Options())

    assert values(results, names) == [1, 20, 3]
    assert list(results.incomplete(names)) == ["unreached"]


def test_a_scenario_that_hangs_is_stopped(results, monkeypatch):
    monkeypatch.setattr(suite, "GRACE_SECONDS", 0.2)

    suite.run_suite([giving("hung", 1, then=threading.Event().wait)], [], results, suite.Options())

    assert "TookTooLong" in results.incomplete(["hung"])["hung"]


def test_a_peer_that_fails_leaves_the_other_contenders_their_figures():
    failures = []
    contenders = [Contender("Peer", fail, peer="Peer"), Contender("queued", rates(1, 9, 4))]

    standings = Standings(interleave(contenders, 3, failures))

    assert standings.best("queued") == Reading("queued", 4, runs=3)
    assert standings.best("Peer").value is None
    assert failures == ["Peer: OSError('no space left')"]


def test_a_failure_of_our_own_fails_the_comparison():
    with pytest.raises(OSError):
        interleave([Contender("queued", fail)], 1, [])


def test_slow_contenders_and_beaten_variants_are_not_repeated():
    contenders = [
        Contender("quick", rates(5), "1 process"),
        Contender("quick", rates(8, 6, 7), "2 processes"),
        Contender("slow", rates(1), once=True),
    ]

    medians = interleave(contenders, 3, [])

    assert [(each.metrics["rate"], each.runs) for each in medians] == [(5, 1), (7, 3), (1, 1)]


def test_the_soak_fails_for_what_still_grows_and_not_for_what_has_settled():
    rising = [100 + n for n in range(soak.SAMPLES)]
    settled = [min(value, 170) for value in rising]
    drawn = {soak.MEMORY: {"leak": rising}, soak.SIZES: {"queue": settled}}

    (found,) = soak.still_growing(drawn)

    assert "leak" in found
