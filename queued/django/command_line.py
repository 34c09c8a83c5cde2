"""Gives the `queue` command its configuration from Django's settings."""

import os
import site
import sys
import sysconfig
from collections.abc import Callable
from functools import cached_property

from queued.cli.app import App
from queued.cli.discovery import KnownService, in_new_process
from queued.client.base import producer_of
from queued.client.queue import Queue
from queued.config import Config
from queued.django import client
from queued.django.host import DjangoHost
from queued.django.settings import database_alias, load_settings, read_config
from queued.errors import ConfigError, InvalidInput
from queued.store.database import Database


class DjangoApp(App):
    """Takes its configuration from Django's settings."""

    # Below "django", whose handlers mail the ADMINS.
    error_logger = "django.queued"

    def __init__(self, config_path: str | None, database_url: str | None) -> None:
        if config_path or database_url:
            raise InvalidInput(
                "`manage.py queue` goes by Django's settings, so it takes neither --config nor "
                "--database-url; change QUEUED, or use --settings"
            )
        super().__init__(None, None)

    @cached_property
    def config(self) -> Config:
        return read_config()

    @cached_property
    def queue(self) -> Queue:
        return client.queue if self._is_private() else Queue.from_config(self.config)

    @cached_property
    def database(self) -> Database:
        return producer_of(client.queue).database if self._is_private() else super().database

    @cached_property
    def services(self) -> list[KnownService]:
        _pass_on_import_path()
        return super().services

    def database_is_missing(self) -> bool:
        return not self.database.is_borrowed and super().database_is_missing()

    def config_reader(self) -> Callable[[], Config]:
        _pass_on_import_path()
        unused = [_read_config_anew()]
        if unused[0].url != self.config.url:
            raise ConfigError(
                "workers read the settings anew, and would use another database than this "
                "process; in a test, call queued.testing.drain(queue)"
            )
        return lambda: unused.pop() if unused else _read_config_anew()

    def _is_private(self) -> bool:
        """Tell whether only Django's connection will do, as when a test calls the command."""
        host = DjangoHost(database_alias())
        if client.is_private(host):
            return True
        if "django.test" in sys.modules:
            host.connection()  # A test that may not use the database raises here.
        return False


def _pass_on_import_path() -> None:
    """Let the processes that this one starts import from the folders that manage.py has added."""
    standard = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    folders = [os.path.abspath(folder) for folder in sys.path]
    added = [each for each in folders if os.path.isdir(each) and not each.startswith(standard)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(added))


def _read_config_anew() -> Config:
    """Read the settings in a new process, since this one cannot import them a second time."""
    return in_new_process("the settings", load_settings)
