"""A throwaway RabbitMQ on loopback, with its own port mapper, ports and folder.

TEST_RABBITMQ_BIN names the folder of the installation to use. The default is the system's.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from tests.support.ports import free_port
from tests.support.waiting import wait_until

# Debian's /usr/sbin/rabbitmq-server is a wrapper that switches to the system's user and folders.
_FOLDERS = ["/usr/lib/rabbitmq/bin", "/opt/homebrew/sbin", "/usr/local/sbin"]
_CHOSEN = os.environ.get("TEST_RABBITMQ_BIN")
_LOOPBACK = "-kernel inet_dist_use_interface {127,0,0,1} -start_epmd false"
PASSWORD = "s3cret-word"


class RabbitMQMissing(Exception):
    """The broker is not installed."""


def _program(name: str) -> str:
    if _CHOSEN:
        if found := shutil.which(name, path=_CHOSEN):
            return found
        raise FileNotFoundError(f"TEST_RABBITMQ_BIN is {_CHOSEN}, which has no {name}")
    if found := shutil.which(name, path=os.pathsep.join([*_FOLDERS, *os.get_exec_path()])):
        return found
    raise RabbitMQMissing(f"RabbitMQ is not installed: {name} is not on the PATH")


class RabbitMQ:
    """with RabbitMQ() as broker: connect to `broker.url`."""

    def __init__(self) -> None:
        self._server, self._epmd = _program("rabbitmq-server"), _program("epmd")
        ports: set[int] = set()
        while len(ports) < 3:
            ports.add(free_port())
        self.port, self._epmd_port, distribution_port = ports
        self.url = f"amqp://shop:{PASSWORD}@127.0.0.1:{self.port}/"
        self.folder = Path(tempfile.mkdtemp(prefix="queued-rabbitmq-"))
        self.log = self.folder / "broker.log"
        self.process: subprocess.Popen[bytes] | None = None
        self._mapper: subprocess.Popen[bytes] | None = None
        (self.folder / "plugins").write_text("[].")
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.default = 127.0.0.1:{self.port}\n"
            f"default_user = shop\ndefault_pass = {PASSWORD}\n"
        )
        self._env = {
            "PATH": os.pathsep.join(filter(None, [_CHOSEN, os.environ["PATH"]])),
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self._epmd_port),
            "RABBITMQ_NODENAME": "queued@localhost",
            "RABBITMQ_DIST_PORT": str(distribution_port),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "absent"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "absent.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SCHEDULER_BIND_TYPE": "u",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"-noinput {_LOOPBACK}",
            "RABBITMQ_CTL_ERL_ARGS": _LOOPBACK,
            # Makes the script exec the broker, so that `process` is the broker itself.
            "RABBITMQ_ALLOW_INPUT": "1",
            # Also for the helper node that the broker starts while it boots.
            "ERL_FLAGS": "-kernel inet_dist_use_interface {127,0,0,1}",
        }

    def __enter__(self) -> Self:
        try:
            self._mapper = self._spawn(self._epmd)
            wait_until(lambda: _listens(self._epmd_port), "epmd to start")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        if self._mapper:
            self._mapper.kill()
            self._mapper.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self) -> None:
        """Start, on the same port and data as before, and wait until connections are accepted."""
        self.process = self.process or self._spawn(self._server)
        wait_until(self._is_up, "RabbitMQ to start", timeout=110, interval=0.1)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def control(self, *arguments: str) -> None:
        """Run `rabbitmqctl` on this broker."""
        command = [_program("rabbitmqctl"), *arguments]
        done = subprocess.run(command, env=self._env, capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stdout + done.stderr

    def _spawn(self, program: str) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [program],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=self._env,
                start_new_session=True,
            )

    def _is_up(self) -> bool:
        assert self.process
        if self.process.poll() is not None:
            raise RuntimeError(f"RabbitMQ did not start:\n{self.log.read_text()[-2000:]}")
        return _listens(self.port)


def _listens(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
