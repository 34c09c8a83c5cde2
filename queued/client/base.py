"""Holds what the parts of `Queue` share: its settings and its database."""

from __future__ import annotations

import os
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Self

from queued.client.producer import Producer
from queued.domain.rules import Rules
from queued.store import shared_rules
from queued.store.database import Database
from queued.store.session import Session

if TYPE_CHECKING:
    from sqlalchemy import URL, Engine

    from queued.client.scheduling import Schedules
    from queued.config import Config


class QueueBase:
    """Opens and closes a queue."""

    def __init__(
        self,
        target: str | URL | Engine,
        *,
        schema: str | None = None,
        auto_migrate: bool = True,
        notify: bool = True,
        tracing: bool = False,
    ) -> None:
        self._settings = {"schema": schema, "auto_migrate": auto_migrate, "notify": notify}
        database = Database(target, schema, notify=notify)
        self._producer = Producer(database, auto_migrate=auto_migrate)
        if tracing:
            self._settings["tracing"] = True
            self._producer.start_tracing()

    @classmethod
    def from_config(
        cls, path: str | os.PathLike[str] | Config | None = None, database_url: str | None = None
    ) -> Self:
        """Open the queue that the `queue` command would use, given the same file and URL."""
        from queued.config import Config, load_config

        config = path if isinstance(path, Config) else load_config(path, database_url)
        queue = cls(
            config.url,
            schema=config.schema_name,
            auto_migrate=config.auto_migrate,
            notify=config.notify,
        )
        queue.config = config
        if config.tracing:
            queue._producer.start_tracing()
        if config.rabbitmq:
            queue._producer.notifier.fall_back_on(config.rabbitmq)
        return queue

    @cached_property
    def config(self) -> Config:
        """Return the configuration that it was made from, or else the defaults."""
        from queued.config import Config

        url = self._producer.database.url_text()
        return Config.model_validate({"database_url": url, **self._settings})

    def close(self) -> None:
        """Close its connections. A later call opens new ones."""
        self._producer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Queue {self._producer.database}>"

    @property
    def _database(self) -> Database:
        return self._producer.ready()

    @property
    def _has_config(self) -> bool:
        return "config" in vars(self)


def schedules_of(queue: QueueBase, *, follows_processors: bool = False) -> Schedules:
    from queued.client.scheduling import Schedules

    config = queue.config
    configured = config.schedules if config.file or config.schedules else None
    return Schedules(queue._producer, configured, follows_processors=follows_processors)


def producer_of(queue: QueueBase) -> Producer:
    """Return what a queue reaches its database through. It is no attribute: `Queue` is public."""
    return queue._producer


def replace_producer(queue: QueueBase, producer: Producer) -> None:
    """Make a queue that has not been used yet reach its database in another way."""
    queue._producer = producer


def rules_of(queue: QueueBase, session: Session | None = None) -> Rules:
    """Return the rules that processors go by or, before any has run, the configuration's."""
    with nullcontext(session) if session else queue._database.session() as opened:
        shared = shared_rules.read(opened)
    return queue.config.rules() if shared == Rules() and queue._has_config else shared
