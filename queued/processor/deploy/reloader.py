"""Tries a configuration and its services in a worker, before the daemon goes by them."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from queued.config.settings import Config
from queued.domain.rules import Rules
from queued.errors import ConfigError, DatabaseError
from queued.parsing.urls import database_file
from queued.processor.deploy.lock import ProcessorLock
from queued.processor.deploy.release import Release, package_checksum
from queued.processor.deploy.systemd import Systemd
from queued.processor.lease.heartbeat import Heartbeat
from queued.processor.pools.handle import WorkerHandle
from queued.processor.pools.supervisor import Supervisor
from queued.processor.settings import Options, Settings
from queued.services.registry import with_entry_points
from queued.store.processors import reloads
from queued.store.processors.reloads import Answer
from queued.worker.protocol import WorkerSettings

# The attributes of Config that a reload cannot change, each with its key in the file.
_NEED_RESTART = {
    "state_path": "state_dir",
    "url": "database_url",
    "schema_name": "schema",
    "notify": "notify",
    "tracing": "tracing",
    "listen_url": "listen_url",
}
# How often to look whether the release has been deleted, and to try its successor again.
_LOOK_INTERVAL = 0.5
_RETRY_INTERVAL = 5.0

# It is given the reason if a reload was refused, and None if it has succeeded.
OnEnd = Callable[[str | None], None]


class _Candidate(NamedTuple):
    """Holds a configuration that is being tried, and the worker that loads its services."""

    config: Config
    release: Release
    worker: WorkerHandle


class ConfigReloader:
    """Owns the daemon's configuration and settings, and replaces them when a reload succeeds."""

    def __init__(
        self,
        config: Config,
        release: Release,
        options: Options,
        workers: Supervisor,
        apply: Callable[[Config, Settings], None],
        lock: ProcessorLock,
        systemd: Systemd,
        log: Any,
    ) -> None:
        """`apply` is given each configuration whose services load. It may raise ConfigError."""
        self.config = config
        self.settings = _settings(config, options, Rules())
        self.has_loaded = False
        self._release = self._first_release = release
        self._checksum = package_checksum()
        self._look_at = 0.0
        self._options = options
        self._workers = workers
        self._apply = apply
        self._lock = lock
        self._systemd = systemd
        self._log = log
        self._candidate: _Candidate | None = None
        self._on_end: OnEnd | None = None

    def load(self, config: Config, release: Release | None = None) -> None:
        """Start a worker that loads the configuration's services. `check` sees how it went."""
        sources = with_entry_points(config.service_sources())
        url, timeout = self.config.url, config.processor.import_timeout
        settings = WorkerSettings(
            sources,
            self._options.quiet,
            url,
            config.schema_name,
            timeout,
            tracing=config.tracing,
            keeps_logs=config.defaults.keep_logs != "none",
            max_memory=config.processor.max_worker_memory,
        )
        try:
            worker = self._workers.start_candidate(settings)
        except OSError as error:
            raise ConfigError(f"cannot start a worker: {error}") from None
        self._candidate = _Candidate(config, release or self._release, worker)
        self._systemd.say_loading(timeout)

    def reload(self) -> None:
        """Follow the links to the latest release, read its configuration, and load that."""
        self._systemd.say_reloading()
        release = self._release.latest()
        try:
            with release.entered(self._release):
                config = release.load_config()
                self._refuse_what_needs_restart(config, release)
                self.load(config, release)
        except ConfigError as error:
            self._log_refusal(error)

    def reload_on_request(self, on_end: OnEnd) -> None:
        """Reload, and report how that ends."""
        self._on_end = on_end
        self.reload()

    def check(self) -> None:
        """Accept or refuse a candidate that has answered. At the start, a refusal is raised."""
        if (hooks := self._workers.hooks) and hooks is not self.settings.rules.hooks:
            self.settings = replace(self.settings, rules=replace(self.settings.rules, hooks=hooks))
        if self._candidate is None:
            self._reload_if_replaced()
            return
        config, release, worker = self._candidate
        if worker.declared is None and worker.problem is None:
            return
        self._candidate = None
        try:
            if worker.declared is None:
                raise ConfigError(worker.problem)
            settings = _settings(config, self._options, config.rules(worker.declared))
            settings = replace(settings, models=frozenset(worker.declared))
            with release.entered(self._release):
                self._apply(config, settings)
        except ConfigError as error:
            self._workers.reject_candidate()
            if not self.has_loaded:
                raise
            self._log_refusal(error)
            return
        self._workers.accept_candidate()
        release.enter(self._release)
        self._release = release
        self._lock.also_hold(config)
        self._warn_of_state_left_behind(config)
        state = {"state_dir": self.config.state_dir, "database_url": self.config.database_url}
        self.config = config.model_copy(update=state)
        self.settings = settings
        if self.has_loaded:
            self._log.info("processor reloaded", folder=str(config.folder))
        self.has_loaded = True
        self._report_end(None)
        self._systemd.say("READY=1")

    def _reload_if_replaced(self) -> None:
        """Reload unasked once the release has been deleted, since no worker could start in it."""
        if (now := monotonic()) < self._look_at:
            return
        self._look_at = now + _LOOK_INTERVAL
        if self._release.has_been_replaced():
            self._look_at = now + _RETRY_INTERVAL
            self._log.warning("reloading, because the processor's folder has been deleted")
            self.reload()

    def _refuse_what_needs_restart(self, config: Config, release: Release) -> None:
        if package_checksum() != self._checksum:
            raise ConfigError(
                "the version of queued or of Python has changed, which needs a restart"
            )
        for attribute, key in _NEED_RESTART.items():
            old, new = getattr(self.config, attribute), getattr(config, attribute)
            if attribute == "url":
                old, new = database_file(old) or old, database_file(new) or new
            # A path inside the release is the same setting, although it leads elsewhere.
            is_path = attribute in ("state_path", "url") and os.path.isabs(old)
            moved = is_path and os.path.realpath(release.counterpart(old, self._first_release))
            if new != old and str(new) != moved:
                raise ConfigError(f"{key} has changed, which needs a restart")

    def _warn_of_state_left_behind(self, config: Config) -> None:
        if config.url != self.config.url:
            self._log.error(
                "the database is inside a release folder",
                kept=database_file(self.config.url),
                reason="this processor does not see the tasks that the new release adds to its own "
                "file; set state_dir or database_url to a place outside the releases, and restart",
            )

    def _report_end(self, refusal: str | None) -> None:
        if self._on_end:
            self._on_end(refusal)
        self._on_end = None

    def _log_refusal(self, error: ConfigError) -> None:
        self._report_end(str(error))
        self._log.error("reload failed, so nothing has changed", reason=str(error))
        if self.has_loaded:
            self._systemd.say("READY=1")


def _settings(config: Config, options: Options, rules: Rules) -> Settings:
    workers = options.workers or config.processor.workers
    processor = config.processor.model_copy(update={"workers": workers})
    return Settings(options.name, options.categories, processor, rules, config.schedules)


class ReloadRequests:
    """Fetches the requests of `queue reload` from the database, and stores the answers.

    It runs on the heartbeat's thread, and has the main thread do each reload.
    """

    def __init__(self, heartbeat: Heartbeat, reload: Callable[[OnEnd], None]) -> None:
        self._heartbeat = heartbeat
        self._reload = reload
        # The latest request, as the processor's id and a number, and the answers to it.
        self._request: tuple[int, int] | None = None
        self._answers: list[Answer] = []
        self._stored: Answer | None = None

    def check(self) -> None:
        """Begin a requested reload, and store its state. A later call makes up a failure."""
        if (lease := self._heartbeat.lease) is None:
            return
        connection = self._heartbeat.connection
        with contextlib.suppress(DatabaseError):
            with connection.session() as session:
                number = reloads.latest_request(session, lease.id)
            if number and (lease.id, number) != self._request:
                self._request = lease.id, number
                self._answers = [Answer(number)]
                self._stored = None
                self._reload(partial(_note_end, self._answers))
            if number and (answer := self._answers[-1]) != self._stored:
                with connection.transaction(self._heartbeat.brief_options(lease)) as session:
                    reloads.answer(session, lease.id, answer)
                self._stored = answer


def _note_end(answers: list[Answer], refusal: str | None) -> None:
    answers.append(Answer(answers[0].number, "reloaded" if refusal is None else "refused", refusal))
