"""Trying a configuration and its services in a worker, before the daemon goes by them."""

from collections.abc import Callable
from typing import Any

from queued.config.settings import Config
from queued.model.errors import ConfigError
from queued.model.rules import Rules
from queued.processor.pool.handle import WorkerHandle
from queued.processor.pool.pool import Pool
from queued.services.registry import with_entry_points
from queued.worker.protocol import WorkerSettings

_NEED_RESTART = {
    "url": "database_url",
    "schema_name": "schema",
    "state_path": "state_dir",
    "notify": "notify",
    "listen_url": "listen_url",
}


class ConfigReloader:
    def __init__(
        self,
        pool: Pool,
        reread: Callable[[], Config],
        adopt: Callable[[Config, Rules], None],
        log: Any,
        *,
        quiet: bool,
    ) -> None:
        self._pool = pool
        self._reread = reread
        self._adopt = adopt
        self._log = log
        self._quiet = quiet
        self._current: Config | None = None
        self._trying: tuple[Config, WorkerHandle] | None = None

    def load(self, config: Config) -> None:
        sources = with_entry_points(config.service_sources())
        settings = WorkerSettings(sources, self._quiet, config.url, config.schema_name)
        try:
            self._trying = config, self._pool.start_candidate(settings)
        except OSError as error:
            raise ConfigError(f"cannot start a worker: {error.strerror}") from None

    def reload(self) -> None:
        before = self._current or (self._trying and self._trying[0])
        try:
            config = self._reread()
            for attribute, key in _NEED_RESTART.items():
                if getattr(config, attribute) != getattr(before, attribute):
                    raise ConfigError(f"{key} has changed, which needs a restart")
            self.load(config)
        except ConfigError as error:
            self._keep_old(error)

    def check(self) -> None:
        """Raises ConfigError if the services fail to load at the start."""
        if self._trying is None:
            return
        config, worker = self._trying
        if worker.declared is None and worker.problem is None:
            return
        self._trying = None
        try:
            if worker.declared is None:
                raise ConfigError(worker.problem)
            self._adopt(config, config.rules(worker.declared))
        except ConfigError as error:
            self._pool.reject_candidate()
            if self._current is None:
                raise
            self._keep_old(error)
            return
        self._pool.accept_candidate()
        if self._current is not None:
            self._log.info("processor reloaded")
        self._current = config

    def _keep_old(self, error: ConfigError) -> None:
        self._log.error("reload failed, so nothing has changed", reason=str(error))
