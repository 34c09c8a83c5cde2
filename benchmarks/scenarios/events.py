"""What RabbitMQ's events cost a drain, and how soon a subscriber has one."""

import contextlib
import functools
import json
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from queue import SimpleQueue

import pika

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.drain import drain, working
from benchmarks.harness.figures import Figure, Reading
from benchmarks.harness.fixtures import NewDatabase, backlog, empty_queue
from benchmarks.harness.processes import BenchmarkError
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED, Queued
from benchmarks.harness.workload import Workload
from queued import Queue
from queued.rabbitmq.connection import Broker, Connection
from queued.rabbitmq.relay import Confirms
from tests.support.rabbitmq import RabbitMQ

ORDER = 75
EXCHANGE, EVENTS = "queued", "events"
BODY = json.dumps({"filler": "x" * 160})  # about the size of an event
GAP = 0.02  # seconds of idleness before each timed message
WINDOW = 1000  # messages sent before the broker's own rate waits for confirms


@scenario("events", seconds=55)
def events(bench: Bench) -> Iterator[Figure]:
    """With RabbitMQ's events on: the drain, and the time from commit to a subscriber."""
    url = bench.cleanup.enter_context(RabbitMQ()).url
    system = replace(QUEUED, settings=f'[rabbitmq]\nurl = "{url}"')
    for title, new in ("PostgreSQL", bench.postgres), ("SQLite", bench.sqlite):
        yield from _throughput(bench, title, new, system, url)
        yield from _delay(bench, title, new, system, url)


def _throughput(
    bench: Bench, title: str, new: NewDatabase, system: Queued, url: str
) -> Iterator[Figure]:
    workload = Workload(bench.size(40_000), categories=8)
    fixture = backlog(new, workload)

    def drain_with_events() -> Metrics:
        with _bound_queue(url) as channel, fixture.copy() as database:
            result = drain(system, database, workload)
            sent = channel.queue_declare(EVENTS, passive=True).method.message_count
            unsent = database.scalar("SELECT count(*) FROM queue_outbox")
        if not sent or sent + unsent < result.finished:
            raise BenchmarkError(f"{result.finished} tasks ran; {sent} events sent, {unsent} wait")
        return {"rate": result.rate, "unsent at exit": unsent}

    standings = bench.compare(
        Contender("events on", drain_with_events),
        draining("events off", fixture, workload),
        Contender("broker alone", functools.partial(_confirmed_rate, url, workload.tasks)),
    )
    on, off, alone = map(standings.best, ("events on", "events off", "broker alone"))
    assert off.value and alone.value
    name = f"{title}, drain with events on"
    if alone.value < off.value / 2:
        yield Figure(name, "tasks/s", on, Reading("the broker's confirms", alone.value), at_least=1)
    else:
        yield Figure(name, "tasks/s", on, off, at_least=0.5, control=True)


def _delay(
    bench: Bench, title: str, new: NewDatabase, system: Queued, url: str
) -> Iterator[Figure]:
    samples = max(20, bench.size(100))
    standings = bench.compare(
        Contender("queued", lambda: _from_commit(system, empty_queue(new), url, samples)),
        Contender("broker alone", functools.partial(_from_publish, url, samples)),
    )
    for metric in ("p50", "p99"):
        ours, floor = (standings.best(name, metric=metric) for name in ("queued", "broker alone"))
        yield Figure(f"{title}, commit to a subscriber, {metric}", "ms", ours, floor)


@contextlib.contextmanager
def _bound_queue(url: str) -> Iterator[pika.adapters.thread_safe_connection.Channel]:
    """A durable queue for every event, so that the broker has to store them."""
    with pika.Connection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.exchange_declare(EXCHANGE, "topic", durable=True)
        channel.queue_declare(EVENTS, durable=True)
        channel.queue_bind(EVENTS, EXCHANGE, "#")
        yield channel
        channel.queue_delete(EVENTS)


@contextlib.contextmanager
def _subscriber(url: str) -> Iterator[SimpleQueue[tuple[float, bytes]]]:
    arrivals: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
    with _bound_queue(url) as channel:
        channel.basic_consume(EVENTS, lambda *got: arrivals.put((time.time(), got[-1])), True)
        yield arrivals


def _confirmed_rate(url: str, count: int) -> Metrics:
    """Over queued's own connection, which is the quickest way that pika has."""
    with _bound_queue(url), contextlib.closing(Connection(Broker(url))) as connection:
        connection.open()
        confirms = Confirms()
        connection.call("confirm_delivery", confirms.record)
        start = time.monotonic()
        for first in range(0, count, WINDOW):
            numbers = range(first, min(first + WINDOW, count))
            confirms.expect(len(numbers))
            for number in numbers:
                connection.publish(EXCHANGE, "task.complete", BODY, f"{number:032}")
            connection.expect(lambda: not confirms.waiting, 60)
        return {"rate": count / (time.monotonic() - start)}


def _from_commit(system: Queued, database: Database, url: str, samples: int) -> Metrics:
    """From the event's own `time`, read as its transaction began, so the commit is included."""
    delays = []
    with (
        _subscriber(url) as arrivals,
        Queue(database.url) as queue,
        working(system, database, Workload()),
    ):
        for number in range(samples + 1):
            queue.add("bench.task", {"n": number})
            arrived, body = arrivals.get(timeout=60)
            delays.append(arrived - datetime.fromisoformat(json.loads(body)["time"]).timestamp())
            time.sleep(GAP)
    # The first may have waited for the processor to connect.
    return _percentiles(delays[1:])


def _from_publish(url: str, samples: int) -> Metrics:
    delays = []
    with _subscriber(url) as arrivals, pika.Connection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        for _ in range(samples):
            sent = time.time()
            channel.basic_publish(EXCHANGE, "ping", BODY, pika.BasicProperties(delivery_mode=2))
            delays.append(arrivals.get(timeout=60)[0] - sent)
            time.sleep(GAP)
    return _percentiles(delays)


def _percentiles(delays: list[float]) -> Metrics:
    cuts = statistics.quantiles(delays, n=100, method="inclusive")
    return {"p50": cuts[49] * 1000, "p99": cuts[98] * 1000}
