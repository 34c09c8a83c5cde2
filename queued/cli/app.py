"""What every command is given: the configuration and the client, each made on first use."""

from __future__ import annotations

import os
from functools import cached_property
from typing import TYPE_CHECKING

import click

from queued.logs import printable

if TYPE_CHECKING:
    from queued.cli.survey import KnownService
    from queued.client.queue import Queue
    from queued.config import Config


class App:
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
    def services(self) -> list[KnownService]:
        from queued.cli.survey import survey

        return survey(self.config.service_sources())

    def announce_database(self) -> None:
        """A command run in the wrong folder makes a second, empty queue: never silently."""
        file = self.config.state_path / "queue.db"
        if not self.config.database_url and not os.path.exists(file):
            click.echo(f"Creating the default database: {printable(str(file))}", err=True)

    def close(self) -> None:
        if "queue" in vars(self):
            self.queue.close()
