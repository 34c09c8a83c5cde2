"""Tries a configuration and its services in a worker, before the daemon goes by them."""

from collections.abc import Callable
from typing import Any

from queued.config.settings import Config
from queued.model.errors import ConfigError
from queued.model.rules import Rules
from queued.processor.pool.handle import WorkerHandle
from queued.processor.pool.pool import Pool
from queued.processor.settings import Options, Settings
from queued.services.registry import with_entry_points
from queued.worker.protocol import WorkerSettings

# The attributes of Config that a reload cannot change, each with its key in the file.
_NEED_RESTART = {
    "url": "database_url",
    "schema_name": "schema",
    "state_path": "state_dir",
    "notify": "notify",
    "listen_url": "listen_url",
}


class ConfigReloader:
    """Owns the daemon's configuration and settings, and replaces them when a reload succeeds."""

    def __init__(
        self,
        config: Config,
        reread: Callable[[], Config],
        options: Options,
        pool: Pool,
        apply: Callable[[Config, Settings], None],
        log: Any,
    ) -> None:
        """`apply` is given each configuration whose services load. It may raise ConfigError."""
        self.config = config
        self.settings = _settings(config, options, Rules())
        self.has_loaded = False
        self._reread = reread
        self._options = options
        self._pool = pool
        self._apply = apply
        self._log = log
        self._candidate: tuple[Config, WorkerHandle] | None = None

    def load(self, config: Config) -> None:
        """Start a worker that loads the configuration's services. `check` sees how it went."""
        sources = with_entry_points(config.service_sources())
        settings = WorkerSettings(sources, self._options.quiet, config.url, config.schema_name)
        try:
            self._candidate = config, self._pool.start_candidate(settings)
        except OSError as error:
            raise ConfigError(f"cannot start a worker: {error.strerror}") from None

    def reload(self) -> None:
        """Read the configuration file again, and load it."""
        try:
            config = self._reread()
            for attribute, key in _NEED_RESTART.items():
                if getattr(config, attribute) != getattr(self.config, attribute):
                    raise ConfigError(f"{key} has changed, which needs a restart")
            self.load(config)
        except ConfigError as error:
            self._log_refusal(error)

    def check(self) -> None:
        """Accept or refuse a candidate that has answered. At the start, a refusal is raised."""
        if self._candidate is None:
            return
        config, worker = self._candidate
        if worker.declared is None and worker.problem is None:
            return
        self._candidate = None
        try:
            if worker.declared is None:
                raise ConfigError(worker.problem)
            settings = _settings(config, self._options, config.rules(worker.declared))
            self._apply(config, settings)
        except ConfigError as error:
            self._pool.reject_candidate()
            if not self.has_loaded:
                raise
            self._log_refusal(error)
            return
        self._pool.accept_candidate()
        self.config = config
        self.settings = settings
        if self.has_loaded:
            self._log.info("processor reloaded")
        self.has_loaded = True

    def _log_refusal(self, error: ConfigError) -> None:
        self._log.error("reload failed, so nothing has changed", reason=str(error))


def _settings(config: Config, options: Options, rules: Rules) -> Settings:
    workers = options.workers or config.processor.workers
    processor = config.processor.model_copy(update={"workers": workers})
    return Settings(options.name, options.categories, processor, rules, config.schedules)
