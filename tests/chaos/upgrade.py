"""Upgrades a run from the release, by the steps of docs/upgrading.md, while its faults go on."""

import signal
import time

from tests.support.project import QUEUE

_STEP_TIMEOUT = 120


class Upgrade:
    """Takes one step after another, without blocking the run that calls `advance`.

    `use_new_settings` writes the configuration that needs every processor to be new.
    """

    def __init__(self, project, hosts, faults, seconds, use_new_settings):
        self.is_done = False
        self._project, self._hosts, self._faults = project, hosts, faults
        self._use_new_settings = use_new_settings
        # The release runs alone for one pause, and each mix of old and new for another.
        self._pause = seconds / (len(hosts) + 1)
        self._steps = self._take_steps()

    def advance(self):
        next(self._steps, None)

    def _take_steps(self):
        yield from self._wait_out_pause()
        yield from self._upgrade_tables()
        # The release reads no lease files, so the manual asks for short writes on SQLite.
        self._faults.keeps_freezes_short = self._project.database_url.startswith("sqlite")
        yield from _until(lambda: not any(h.frozen for h in self._hosts), "the freezes to end")
        for host in self._hosts:
            yield from self._wait_out_pause()
            yield from self._restart(host)
        self._faults.keeps_freezes_short = False
        self._use_new_settings()
        for host in self._hosts:
            yield from self._reload(host)
        self.is_done = True

    def _wait_out_pause(self):
        end = time.monotonic() + self._pause
        while time.monotonic() < end:
            yield

    def _upgrade_tables(self):
        """Run `queue db upgrade`, and again whenever a fault has taken its database away."""
        give_up = time.monotonic() + _STEP_TIMEOUT
        while True:
            command = self._project.spawn("db", "upgrade")
            while command.running:
                yield
            if command.wait() == 0:
                return
            assert "Traceback" not in command.stderr, command.stderr
            assert time.monotonic() < give_up, command.stderr

    def _restart(self, host):
        yield from _until(lambda: host.ready, f"{host.name} to be ready")
        host.program = QUEUE
        host.end(signal.SIGTERM)
        yield from _until(lambda: host.ready, f"{host.name} to start the new code")

    def _reload(self, host):
        yield from _until(lambda: host.ready, f"{host.name} to be ready")
        process = host.process
        reloads, failures = _count_reloads(process)
        process.signal(signal.SIGHUP)
        yield from _until(
            lambda: host.process is not process or _count_reloads(process) != (reloads, failures),
            f"{host.name} to reload",
        )
        if host.process is process and _count_reloads(process)[0] == reloads:
            yield from self._reload(host)  # A fault has killed the worker that was loading.


def _count_reloads(process):
    """How many reloads have succeeded, and how many have failed."""
    log = process.stderr
    return log.count('"processor reloaded"'), log.count('"reload failed')


def _until(condition, what):
    give_up = time.monotonic() + _STEP_TIMEOUT
    while not condition():
        assert time.monotonic() < give_up, f"the upgrade waited too long for {what}"
        yield
