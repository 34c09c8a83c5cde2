"""The figures in the manual and the README are written from saved results."""

import shutil
from dataclasses import replace

import pytest

from benchmarks.harness.figures import Figure, Reading
from benchmarks.harness.processes import BenchmarkError
from benchmarks.harness.scenario import discover
from benchmarks.reporting import manual
from benchmarks.reporting.results import Results
from tests.support.project import REPOSITORY

OURS = Reading("queued", 26_279, runs=3)
FASTER = Reading("PGQueuer unordered", 41_234, peer="PGQueuer")
CONDITIONS = {"Hardware": "64 cores", "System": "Linux", "Python": "3.99"}


@pytest.fixture
def publish(tmp_path):
    """Publish into copies of the real files, and return the pages and the README."""
    for name in *manual.PAGES, manual.README:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(REPOSITORY / name, tmp_path / name)
    results = Results(tmp_path / "results.json")

    def save_and_publish(*figures):
        results.save("drain-8", figures, [], {}, CONDITIONS)
        manual.publish(results, tmp_path)
        pages = "".join((tmp_path / name).read_text() for name in manual.PAGES)
        return pages, (tmp_path / manual.README).read_text()

    return save_and_publish


def rows(page):
    headings = ("| Figure ", "| --- ")
    return [line for line in page.splitlines() if line[:1] == "|" and not line.startswith(headings)]


def test_each_scenario_stands_once_on_the_pages_but_for_those_that_compare_versions():
    shown = manual.scenarios_in(REPOSITORY)

    assert sorted([*shown, "released", "distant"]) == sorted(discover())


def test_tables_hold_only_the_saved_figures_each_rounded_and_given_once(publish):
    page, _ = publish(
        Figure("Drain", "tasks/s", OURS, FASTER, at_least=2),
        Figure("Drain", "tasks/s", OURS, Reading("a plain drain", 27_000), control=True),
        Figure("Drain", "tasks/s", OURS, Reading("a peer that failed", None)),
        Figure("Idle", "% of a core", Reading("queued", 0.3333), at_most=1),
    )

    assert rows(page) == [
        "| Drain | 3 | 26,000 tasks/s | PGQueuer unordered: 41,000 tasks/s | 0.64 |",
        "|  |  |  | a plain drain | 0.97 |",
        "| Idle | 1 | 0.33% of a core |  |  |",
    ]
    assert "- Machine: 64 cores, Linux," in page
    assert "- Versions: Python 3.99.\n" in page


def test_the_readme_has_the_headline_rates(publish):
    _, readme = publish(Figure("Drain", "tasks/s", OURS, FASTER))

    assert "\n| queued | not run | not run | not run | 26,000 | SQLite," in readme
    assert "\n| PGQueuer | not run | not run | not run | 41,000 | PostgreSQL |" in readme
    assert "\n| Celery | not run | not run |" in readme


def test_a_peer_wins_where_it_is_ahead_by_more_than_the_noise(publish):
    page, _ = publish(
        Figure("A lower rate", "tasks/s", OURS, FASTER),
        Figure("A shorter time", "ms", OURS, FASTER),
        Figure("A longer time", "ms", OURS, replace(FASTER, value=20_000)),
        Figure("Within the noise", "tasks/s", OURS, replace(FASTER, value=28_000)),
        Figure("No peer", "tasks/s", OURS, Reading("bare SQL", 50_000)),
    )

    assert "-->\n\n- A lower rate: PGQueuer\n- A longer time: PGQueuer\n\n<!-- end" in page


def test_publishing_again_changes_nothing(publish):
    figure = Figure("Drain", "tasks/s", OURS, FASTER)

    assert publish(figure) == publish(figure)


def test_a_peers_figure_from_an_earlier_run_is_refused(publish):
    with pytest.raises(BenchmarkError, match="--no-peers"):
        publish(Figure("Drain", "tasks/s", OURS, replace(FASTER, earlier=True)))
