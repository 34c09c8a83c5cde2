"""Makes queued a Django app: put "queued.django" in INSTALLED_APPS."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from queued.django.backend import Backend
    from queued.django.client import async_queue, queue

__all__ = ["Backend", "async_queue", "queue"]

# Loaded on first use: the client imports SQLAlchemy, and the backend needs Django 6.
_HOMES = {"Backend": "backend", "async_queue": "client", "queue": "client"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'queued.django' has no attribute {name!r}")
        return getattr(import_module(f"queued.django.{_HOMES[name]}"), name)
