"""Each service's times and failures: in the client, on their page, and in Prometheus."""

import json
import math

import pytest

from queued.reports.timings import Histogram
from queued.store import timings
from tests.support.dashboard import start_web
from tests.support.project import REPOSITORY
from tests.support.prometheus import Prometheus
from tests.support.waiting import wait_until

SLOW = """
    import time
    from queued import service

    @service("slow", shared=True)
    def slow(payload):
        time.sleep(0.11)
"""


def add_work(queue):
    queue.add("slow")
    queue.add("fail", {"times": 1})
    queue.add("unknown")


@pytest.fixture
def project(project):
    project.add_services(SLOW)
    project.configure(defaults={"backoff": 0, "max_executions": 2})
    return project


@pytest.mark.every_database
def test_runs_waits_and_failures_are_counted_by_service(project, visitor):
    queue = project.queue
    add_work(queue)
    project.drain()

    found = {each.model: each for each in queue.timings()}
    counts = {name: (each.run.count, each.wait.count, each.failed) for name, each in found.items()}
    assert counts == {"slow": (1, 1, 0), "fail": (2, 1, 1), "other": (2, 1, 2)}
    assert found["slow"].run.percentile(50) > 0.1
    assert queue.timings(60) == queue.timings()
    assert queue.timings(60, ago=60) == []

    project.sql("UPDATE queue_timings SET minute = minute - 60 WHERE minute > 0")
    queue.add("fail", {"times": 0})
    project.drain()
    [row] = visitor.open("/").click("Services").rows()
    assert row[:3] == ["fail", "1", "0.0% was 50.0%"]


def test_services_past_the_limit_share_one_series(project, monkeypatch):
    monkeypatch.setattr(timings, "MOST_SERVICES", 2)
    figures = timings.figures_of(0, Histogram.of([1]), Histogram.of([]))

    for names in "bc", "abcd":
        project.queue._database.write(
            lambda session, names=names: timings.add(session, dict.fromkeys(names, figures))
        )

    counts = {each.model: each.run.count for each in project.queue.timings()}
    assert counts == {"b": 2, "c": 2, "other": 2}


@pytest.mark.any_database
def test_every_query_of_the_grafana_dashboard_has_an_answer(project):
    panels = json.loads((REPOSITORY / "deploy/grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    project.start()
    prometheus = Prometheus(project, start_web(project)[1])

    def unanswered():
        add_work(project.queue)
        answers = {
            each: prometheus.query(each.replace("$__rate_interval", "1m")) for each in queries
        }
        return [each for each in queries if not any(map(math.isfinite, values_of(answers[each])))]

    wait_until(lambda: not unanswered(), "an answer to every query", interval=0.5)
    [(_, p50)] = prometheus.query(
        'histogram_quantile(0.5, queued_service_run_seconds_bucket{service="slow"})'
    )
    assert p50 > 0.1


def values_of(series):
    return [value for _, value in series]
