"""One broker for the whole folder. Each test has its own exchange and queues on it."""

import os
import signal
import threading

import pytest
import structlog.testing

from queued.config import load_config
from queued.rabbitmq.bridge import Bridge
from queued.store.database import Database
from tests.support.peer import Peer
from tests.support.rabbitmq import RabbitMQ, RabbitMQMissing


@pytest.fixture(scope="session")
def running_broker():
    try:
        broker = RabbitMQ()
    except RabbitMQMissing as missing:
        pytest.skip(str(missing))
    with broker:
        yield broker


@pytest.fixture
def broker(running_broker):
    """It is up again for the next test, whatever this one did to it."""
    yield running_broker
    if running_broker.process:
        running_broker.process.send_signal(signal.SIGCONT)
    running_broker.start()


@pytest.fixture
def peer(broker):
    """Another system on the same broker."""
    with Peer(broker.url, f"test-{os.urandom(4).hex()}") as peer:
        yield peer


@pytest.fixture
def project(project, peer):
    project.configure(rabbitmq=peer.settings, defaults={"backoff": 0})
    return project


class Running:
    """A bridge without a daemon, for what needs no task to run."""

    def __init__(self, project):
        config = load_config(project.config_file)
        self.database = Database(config.url, notify=config.notify)
        self._capture = structlog.testing.LogCapture()
        self.wakes = []
        log = structlog.wrap_logger(None, processors=[self._capture])
        self.bridge = Bridge(config, self.database, log, lambda: self.wakes.append(1))
        before = set(threading.enumerate())
        self.bridge.start()
        self._threads = [t for t in set(threading.enumerate()) - before if "queued" in t.name]

    def threads(self):
        return [thread for thread in self._threads if thread.is_alive()]

    def logs(self, event):
        return [entry for entry in self._capture.entries if entry["event"] == event]


@pytest.fixture
def start_bridge(project):
    started = []

    def start():
        project.queue.list()  # creates the tables
        started.append(Running(project))
        return started[-1]

    yield start
    for running in started:
        running.bridge.stop(1)
        running.database.close()
