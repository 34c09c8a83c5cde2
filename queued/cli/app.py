"""Gives every command its configuration, client and database."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import click

from queued.formatting import printable
from queued.parsing.patterns import entry_for

if TYPE_CHECKING:
    from queued.cli.discovery import KnownService
    from queued.client.queue import Queue
    from queued.config import Config
    from queued.store.database import Database


class App:
    """Holds what the commands share, and creates each part on first use."""

    # See `Options`.
    error_logger: str | None = None

    def __init__(self, config_path: str | None, database_url: str | None) -> None:
        self.config_path = config_path
        self.database_url = database_url

    @cached_property
    def config(self) -> Config:
        from queued.config import load_config

        return load_config(self.config_path, self.database_url)

    @cached_property
    def queue(self) -> Queue:
        from queued.client.queue import Queue

        self.announce_database()
        return Queue.from_config(self.config)

    @cached_property
    def database(self) -> Database:
        """Return the database. Unlike the client, it creates no tables."""
        from queued.store.database import Database

        return Database(self.config.url, self.config.schema_name, notify=False)

    @cached_property
    def services(self) -> list[KnownService]:
        from queued.cli.discovery import find_services, in_new_process

        sources, timeout = self.config.service_sources(), self.config.processor.import_timeout
        return in_new_process("the services", find_services, sources, timeout)

    def may_have_service(self, model: str) -> bool:
        """Tell whether a model has a service. A producer's configuration may list none."""
        config = self.config
        if entry_for(config.services, model) or not (config.imports or config.services):
            return True
        return any(service.model == model for service in self.services)

    def config_reader(self) -> Callable[[], Config] | None:
        """Return how a processor reads its configuration anew, if that is not from a file."""
        return None

    def database_is_missing(self) -> bool:
        """Tell whether the database is a SQLite file that connecting would create."""
        file = self.database.backend.url.database
        return self.database.backend.capabilities.is_file and not os.path.exists(file or "")

    def announce_database(self) -> None:
        """Say so if the default database is about to be created.

        Otherwise a command run in the wrong folder would silently make a second, empty queue.
        """
        file = self.config.state_path / "queue.db"
        if not self.config.database_url and not os.path.exists(file):
            _ = self.database  # Raise for invalid settings before announcing anything.
            click.echo(f"Creating the default database: {printable(str(file))}", err=True)
            if hint := self.configuration_hint():
                click.echo(f"Note: {printable(hint)}", err=True)

    def configuration_hint(self) -> str | None:
        from queued.config.loading import overlooked_file

        if self.config.file:
            return None
        if os.path.isfile("manage.py") and not self.config.database_url:
            return "Django's settings are not read; for its queue, run `python manage.py queue`"
        if not (meant := overlooked_file()):
            return None
        return f"{meant} is not read, only a queued.toml in the current folder; give it to --config"

    def close(self) -> None:
        for name in vars(self).keys() & {"queue", "database"}:
            getattr(self, name).close()
