"""One run: start everything, add tasks and strike faults, let it settle, gather the evidence."""

import contextlib
import json
import math
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from random import Random

from tests.chaos import journal, tenants, workload
from tests.chaos.evidence import Evidence, read_quota_used, read_rows, read_side_rows
from tests.chaos.faults import BROKER_FAULTS, PROCESS_FAULTS, SERVER_FAULTS, Faults
from tests.chaos.host import Host
from tests.chaos.levels import Levels
from tests.chaos.subscriber import Subscriber
from tests.support.mysql import MariaDB, MySQL
from tests.support.postgres import Postgres
from tests.support.processes import is_alive
from tests.support.project import REPOSITORY, Project
from tests.support.proxy import Proxy
from tests.support.rabbitmq import RabbitMQ
from tests.support.triggers import refuse
from tests.support.waiting import wait_until

_UNSETTLED = (
    "SELECT count(*) + (SELECT count(*) FROM queue_outbox) FROM queue"
    " WHERE status IN ('Pending', 'Processing') OR run_at IS NOT NULL OR step = 'cleanup'"
)
# Only a server's processes crash, not the machine, so syncing would just slow each recovery.
SERVERS = {
    "postgresql": partial(Postgres, fsync="off", checkpoint_timeout="30s"),
    "mariadb": MariaDB,
    "mysql8": MySQL,
}
_TICK = 0.05
_SAMPLES = 100
# In a shorter run, memory is still rising to its level.
_SECONDS_TO_LEVEL = 45


@dataclass(frozen=True)
class Options:
    seed: int
    database: str = "postgresql"
    faults: int = 60
    tasks: int = 10_000
    interval: float = 0.6
    kinds: tuple[str, ...] = ()
    workload: str = "mixed"
    # Three adds in four get this much work, so that more faults meet running tasks.
    work_seconds: float = 0.0
    processors: int = 3
    workers: int = 2
    producers: int = 8
    lease: float = 4.0
    batch_size: int = 500
    broker: bool = False
    sabotage: str | None = None
    # With no task ending for this long, the rest count as stuck.
    patience: float = 60.0

    @property
    def possible_faults(self):
        on_server = SERVER_FAULTS if self.database in SERVERS else {}
        return PROCESS_FAULTS | on_server | (BROKER_FAULTS if self.broker else {})

    @property
    def has_tenants(self):
        """Whether debounced adds and stored schedules go on beside the workload."""
        return self.workload == "mixed" or self.sabotage == "tenants"

    @property
    def seconds(self):
        """How long tasks are added for, and faults strike if the machine keeps up."""
        return self.faults * self.interval


def run(options, folder, report_progress=lambda text: None):
    with contextlib.ExitStack() as stack:
        make = SERVERS.get(options.database)
        server = make and stack.enter_context(make())
        project = stack.enter_context(Project(folder, server and server.create_database()))
        return _Run(options, project, server, stack, report_progress).play()


class _Run:
    def __init__(self, options, project, server, stack, report_progress):
        self.options, self.project, self.report_progress = options, project, report_progress
        self.journal = project.path / "chaos.jsonl"
        broker = options.broker and stack.enter_context(RabbitMQ())
        self.subscriber = broker and Subscriber(broker)
        self._prepare()
        proxies = [
            server and stack.enter_context(Proxy(project.database_url))
            for _ in range(options.processors)
        ]
        self.hosts = [
            Host(project, f"host{number}", proxy, options.sabotage)
            for number, proxy in enumerate(proxies)
        ]
        self.producers = [self._start_producer(f"p{n}") for n in range(options.producers)]
        kinds = options.kinds or options.possible_faults
        self.faults = Faults(
            Random(options.seed), kinds, options.faults, self.hosts, server, broker, options.lease
        )
        stack.callback(self.faults.wait_until_mended)
        self.levels = None
        self._sample_every = max(_TICK, options.seconds / _SAMPLES)
        self._next_sample = 0

    def play(self):
        wait_until(self._everyone_is_ready, "processors and producers to start", timeout=90)
        began = time.monotonic()
        if self.options.has_tenants:
            tenants.start_schedules(self.project)
        self.levels = Levels(self.hosts[0].process.pid)
        _let_begin(self.producers)
        self._strike()
        while any(producer.running for producer in self.producers):
            self._pass(_TICK)
        self.faults.wait_until_mended()
        self.ticks = tenants.stop_schedules(self.project) if self.options.has_tenants else []
        self._settle()
        seconds = time.monotonic() - began
        return self._gather(seconds, survivors=self._stop())

    def _prepare(self):
        options, project = self.options, self.project
        project.env |= {"PYTHONPATH": str(REPOSITORY), journal.VARIABLE: str(self.journal)}
        # Hundreds of processes start, and each would compile everything again.
        project.env.pop("PYTHONDONTWRITEBYTECODE", None)
        project.configure(
            imports=["tests.chaos.services", "tests.chaos.workflows"],
            processor={
                "workers": options.workers,
                "tasks_per_worker": workload.SLOTS,
                "lease": options.lease,
                "batch_size": options.batch_size,
                "poll_interval": "250ms",
                "shutdown_timeout": "1s",
            },
            defaults={"backoff": "50ms", "max_backoff": "500ms"},
            categories=workload.CATEGORIES,
            limits=workload.LIMITS,
            services=workload.SERVICES,
            rabbitmq=self.subscriber.settings if self.subscriber else None,
        )
        creation = project.spawn("db", "upgrade")
        assert creation.wait() == 0, creation.stderr
        project.sql("CREATE TABLE ledger (task_id BIGINT, trial INTEGER)")
        project.sql("CREATE TABLE bulk_ledger (task_id BIGINT)")
        refuse(project, "UPDATE", "NEW.result = '\"unstorable\"'")

    def _start_producer(self, name):
        options = self.options
        order = {"url": self.project.database_url, "name": name, "seed": options.seed}
        order |= {"workload": options.workload, "lease": options.lease}
        order["tasks"] = math.ceil(options.tasks / options.producers)
        order["debounces"] = options.has_tenants and name == "p0"
        order |= {"sabotage": options.sabotage, "work_seconds": options.work_seconds}
        order["seconds"] = options.seconds
        command = "-m", "tests.chaos.producer", json.dumps(order)
        return self.project.spawn(*command, program=sys.executable, stdin=subprocess.PIPE)

    def _everyone_is_ready(self):
        for process in self.producers + [host.process for host in self.hosts]:
            assert process.running, process.stderr
        return all(host.ready for host in self.hosts) and all(p.stdout for p in self.producers)

    def _strike(self):
        due = time.monotonic()
        while (count := self.faults.struck.total()) < self.options.faults:
            self._pass(
                max(self.options.interval / 3, due + self.options.interval - time.monotonic())
            )
            self.faults.strike()
            if self.faults.struck.total() > count:
                due += self.options.interval
                self.report_progress(f"{count + 1} of {self.options.faults} faults")

    def _settle(self):
        fewest, give_up = math.inf, math.inf
        while (left := self.project.sql(_UNSETTLED)[0][0]) and time.monotonic() < give_up:
            if left < fewest:
                fewest, give_up = left, time.monotonic() + self.options.patience
            self.report_progress(f"{left} tasks to go")
            self._pass(0.25)

    def _pass(self, seconds):
        until = time.monotonic() + seconds
        while (now := time.monotonic()) < until:
            for host in self.hosts:
                host.supervise()
            if self.levels and now >= self._next_sample:
                self._next_sample = now + self._sample_every
                self.levels.sample()
            time.sleep(min(_TICK, until - now))

    def _stop(self):
        """Stop the processors, and return the workers that outlive them."""
        for host in self.hosts:
            wait_until(lambda h=host: h.ready or not h.process.running, "a processor to start")
            if host.process.running:
                host.end(signal.SIGTERM)
        for host in self.hosts:
            host.process.wait()
        children = {child for process in self.project.processes for child in process._seen}
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not any(map(_lives, children)), timeout=10)
        return [child.pid for child in children if _lives(child)]

    def _gather(self, seconds, survivors):
        is_long = self.options.seconds >= _SECONDS_TO_LEVEL
        evidence = Evidence(
            self.options,
            journal.read(self.journal),
            *read_rows(self.project),
            faults=self.faults.struck,
            levels=self.levels.summary() if is_long else [],
            seconds=seconds,
            ticks=self.ticks,
            quota_used=read_quota_used(self.project),
            side_rows=read_side_rows(self.project),
            bulk_ledger=[row[0] for row in self.project.sql("SELECT task_id FROM bulk_ledger")],
            delivered=self.subscriber.read() if self.subscriber else None,
        )
        evidence.process_errors += [f"process {pid} outlived its processor" for pid in survivors]
        for producer in self.producers:
            if producer.wait():
                evidence.process_errors.append(f"a producer failed: {producer.stderr[-1000:]}")
        for host in self.hosts:
            evidence.events["lost commit replies"] += host.proxy.lost_replies if host.proxy else 0
            for process in host.processes:
                evidence.add_processor(process, host.ended.get(process))
        return evidence


def _let_begin(producers):
    for producer in producers:
        producer.popen.stdin.close()


def _lives(process):
    return process.is_running() and is_alive(process.pid)
