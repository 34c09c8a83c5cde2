"""Says what a web framework's integration does for the processes that run services."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from queued.services.service import Service
    from queued.services.task import Task
    from queued.store.database import Database


class Framework(Protocol):
    """Sets a framework up when it is made, which is before any hook or service is imported."""

    def adapt(self, service: Service) -> Service:
        """Return a service that looks after the framework's connections around each call."""

    def adapt_hook(self, around_task: Callable[[Task], Any]) -> Callable[[Task], Any]:
        """Return a hook that finds those connections usable."""

    @staticmethod
    def save_thread_state() -> Callable[[], None]:
        """Return a function that gives another thread the framework's settings of this one."""

    @staticmethod
    def database(url: str, schema: str | None) -> Database:
        """Return the database on which a transactional service's transaction is the framework's."""
