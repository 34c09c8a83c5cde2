"""Provides the clients whose calls join Django's current transaction."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

from asgiref.sync import sync_to_async
from django.core.signals import setting_changed
from django.db import DEFAULT_DB_ALIAS, connections
from django.dispatch import receiver

from queued.client.async_queue import AsyncQueue
from queued.client.base import replace_producer
from queued.client.notifier import ClientNotifier
from queued.client.producer import Producer
from queued.client.queue import Queue
from queued.config import Config
from queued.django.host import DjangoHost, PinnedHost
from queued.django.settings import database_alias, read_config
from queued.domain.new_task import NewTask
from queued.store import schema
from queued.store.backends import django_databases
from queued.store.database import Database
from queued.store.external.hosted_database import BorrowedDatabase, HostedDatabase
from queued.store.session import Session
from queued.store.tables import CURRENT_VERSION
from queued.store.tasks import adding

P = ParamSpec("P")
T = TypeVar("T")


class _Notifier(ClientNotifier):
    """Wakes the processors when Django's transaction commits."""

    def __init__(self, database: BorrowedDatabase) -> None:
        super().__init__(database)
        self._host = database.host

    @contextlib.contextmanager
    def adding_one(self) -> Iterator[str | None]:
        # A deferred notification could be sent before the commit.
        yield self._database.notifier.channel
        self.committed()

    def committed(self) -> None:
        if self._broker or self._database.backend.capabilities.is_file:
            self._host.after_commit(self._wake)

    def _wake(self) -> None:
        self._database.notifier.committed()
        super().committed()


class _Producer(Producer):
    """Works on a borrowed database, which is what makes every call of a Queue join Django."""

    database: BorrowedDatabase

    def __init__(self, config: Config, alias: str) -> None:
        self._config = config
        self._host = DjangoHost(alias)
        super().__init__(self._open(BorrowedDatabase, self._host), auto_migrate=False)
        self.notifier = _Notifier(self.database)
        if config.rabbitmq:
            self.notifier.fall_back_on(config.rabbitmq)
        if config.tracing:
            self.start_tracing()

    def ready(self) -> Database:
        if not self.has_tables:
            with self.database.session() as session:
                version = schema.stored_version(self.database, session)
            if version != CURRENT_VERSION:
                alias = self._host.alias
                flag = "" if alias == DEFAULT_DB_ALIAS else f" --database {alias}"
                raise schema.outdated(self.database, version, f"manage.py migrate{flag}")
            self.has_tables = True
        return self.database

    def processor_database(self) -> Database:
        self.ready()
        with self.database.errors():
            self._host.connection()  # A test that may not use the database raises here.
        if is_private(self._host):
            return self._open(BorrowedDatabase, PinnedHost(self._host.alias))
        return self._open(HostedDatabase, self._host)

    def add(self, task: NewTask, connection: Any) -> int:
        if "unique_key" in task and "debounce" not in task:
            # Taking a key is several statements on some databases.
            (traced,) = self._traced([task])
            return self.write_on(connection, lambda session: adding.add(session, traced))
        return super().add(task, connection)

    @contextlib.contextmanager
    def borrow(self, connection: Any, *, writes_once: bool = False) -> Iterator[Session]:
        if getattr(connection, "alias", None) != self._host.alias:
            with super().borrow(connection, writes_once=writes_once) as session:
                yield session
            return
        with self.ready().transaction() as session:
            yield session
        self.notifier.committed()

    def _open(self, kind: type[HostedDatabase], host: DjangoHost) -> Database:
        config = self._config
        return kind(host, config.url, config.schema_name, notify=config.notify)


def is_private(host: DjangoHost) -> bool:
    """Tell whether no other connection can see what Django's does, as in most tests."""
    return host.in_transaction() or django_databases.is_in_memory(host.wrapper)


class _Current:
    """Keeps the Queue for the settings as they stand. A test runner changes the database's name."""

    def __init__(self) -> None:
        self._known: tuple[str, object, Queue] | None = None

    def get(self) -> Queue:
        if self._known:
            alias, name, known = self._known
            if connections.settings[alias]["NAME"] == name:
                return known
        config, alias = read_config(), database_alias()
        opened = Queue.from_config(config)
        replace_producer(opened, _Producer(config, alias))
        self._known = alias, connections.settings[alias]["NAME"], opened
        return opened

    def forget(self) -> None:
        self._known = None


_current = _Current()


@receiver(setting_changed)
def _forget_settings(*, setting: str, **_: object) -> None:
    if setting in ("QUEUED", "TASKS", "DATABASES", "TIME_ZONE"):
        _current.forget()


class _QueueProxy:
    """Stands for the current Queue, so that importing it reads no settings."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_current.get(), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Queue

    def __enter__(self) -> "_QueueProxy":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(_current.get())


class _AsyncQueue(AsyncQueue):
    """Makes its calls on the thread that runs the ORM's async queries."""

    def __init__(self) -> None:
        self._queue = queue

    async def _to_thread(self, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await sync_to_async(call)(*args, **kwargs)


queue = cast(Queue, _QueueProxy())
async_queue: AsyncQueue = _AsyncQueue()
