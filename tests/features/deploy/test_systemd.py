import contextlib
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import uuid

import pytest

from queued.cli.root import BAD_CONFIGURATION
from tests.support.ports import free_port
from tests.support.programs import require_program
from tests.support.waiting import wait_until

pytestmark = pytest.mark.any_database

UNITS = ["queued.service", "queued-web.service"]
SERVICES = """
    import os

    from queued import service

    @service("environment")
    def environment(payload):
        return list(os.environ)
"""


@contextlib.contextmanager
def notify_socket(abstract=False):
    # Not under tmp_path: a socket's path has room for about 100 bytes.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
    ):
        address = f"@queued-{uuid.uuid4()}" if abstract else f"{folder}/notify"
        manager.bind(address.replace("@", "\0"))
        manager.settimeout(30)
        yield manager, address


def receive(manager, state):
    wait_until(lambda: state in manager.recv(4096).decode().splitlines(), state)


def start_unit(project, deployed, address, *flags):
    [command] = re.findall(r"^ExecStart=(.*)", deployed("queued.service"), re.MULTILINE)
    program, *args = shlex.split(command)
    env = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "300000"}
    return project.spawn(*args, *flags, program=program, env=env)


def values(unit, key):
    return " ".join(re.findall(rf"^{key}=(.*)", unit, re.MULTILINE)).split()


@pytest.mark.parametrize("name", UNITS)
def test_a_unit_starts_after_every_supported_server(deployed, name):
    servers = {f"{each}.service" for each in ("postgresql", "mysql", "mysqld", "mariadb")}

    assert servers <= set(values(deployed(name), "After"))


@pytest.mark.parametrize("name", UNITS)
def test_a_unit_is_restarted_without_a_limit_if_it_cannot_load(deployed, name):
    unit = deployed(name)

    assert values(unit, "Restart") == ["always"]
    assert values(unit, "StartLimitIntervalSec") == ["0"]
    assert str(BAD_CONFIGURATION) not in values(unit, "RestartPreventExitStatus")


def test_a_start_and_a_reload_ask_for_the_time_that_import_timeout_allows(project, deployed):
    project.configure(processor={"import_timeout": "20m"})
    with notify_socket() as (manager, address):
        processor = start_unit(project, deployed, address)
        receive(manager, "EXTEND_TIMEOUT_USEC=1230000000")
        receive(manager, "READY=1")
        project.configure(processor={"import_timeout": "30m"})

        processor.signal(signal.SIGHUP)

        for state in "RELOADING=1", "EXTEND_TIMEOUT_USEC=1830000000", "READY=1":
            receive(manager, state)


def test_systemd_finds_no_fault_in_the_unit(project, deployed):
    unit = project.write("queued.service", deployed("queued.service"))

    done = subprocess.run(
        [require_program("systemd-analyze"), "verify", unit], capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert "queued.service" not in done.stdout + done.stderr  # an unknown key is only a warning


def test_the_unit_reports_ready_alive_and_stopping(project, queue, deployed):
    project.add_services(SERVICES)
    with notify_socket() as (manager, address):
        processor = start_unit(project, deployed, address)
        receive(manager, "READY=1")
        probe, running = queue.add("environment"), queue.add("block")
        while not project.starts(id=running):
            receive(manager, "WATCHDOG=1")
        for _ in range(3):
            receive(manager, "WATCHDOG=1")

        processor.signal(signal.SIGTERM)
        receive(manager, "STOPPING=1")
        project.open_gate()

        assert processor.wait() == 0
    assert "NOTIFY_SOCKET" not in queue.get(probe).result


def test_a_task_that_outlasts_max_time_does_not_start_the_stop_timeout(project, queue, deployed):
    running = queue.add("block")
    with notify_socket() as (manager, address):
        processor = start_unit(project, deployed, address, "--max-time", "5s")
        # Each ping is at least 0.1 s after the last, so these go on until after --max-time.
        said = [manager.recv(4096).decode() for _ in range(65)]
        assert set(said) == {"EXTEND_TIMEOUT_USEC=630000000", "READY=1", "WATCHDOG=1"}

        project.open_gate()
        receive(manager, "STOPPING=1")

        assert processor.wait() == 0
    assert queue.get(running).status == "Complete"


def test_a_stop_asks_for_the_time_that_shutdown_timeout_allows(project, deployed):
    project.configure(processor={"shutdown_timeout": "10m"})
    with notify_socket() as (manager, address):
        processor = start_unit(project, deployed, address)
        receive(manager, "READY=1")

        processor.signal(signal.SIGTERM)

        receive(manager, "EXTEND_TIMEOUT_USEC=615000000")


def test_each_reload_is_reported_from_its_start_to_its_end(project, deployed):
    with notify_socket() as (manager, address):
        processor = start_unit(project, deployed, address)
        receive(manager, "READY=1")
        for source, answer in ("", "processor reloaded"), ("(", "reload failed"):
            project.add_services(source)

            processor.signal(signal.SIGHUP)

            receive(manager, "RELOADING=1")
            receive(manager, "READY=1")
            assert answer in processor.stderr


@pytest.mark.parametrize("obstacle", ["lock", "database"])
def test_a_unit_that_has_to_wait_is_ready_and_alive_meanwhile(project, deployed, obstacle):
    """Otherwise systemd would kill it for never starting."""
    if obstacle == "lock":
        project.start()
    else:
        project.configure(database_url=f"postgresql://queue@127.0.0.1:{free_port()}/shop")

    with notify_socket(abstract=sys.platform == "linux") as (manager, address):
        processor = start_unit(project, deployed, address)
        receive(manager, "READY=1")
        for _ in range(3):
            receive(manager, "WATCHDOG=1")

        assert processor.stop() == 0
    assert not processor.logs("processor started")
