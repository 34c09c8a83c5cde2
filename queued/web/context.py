"""Gives a request the queue and the cache of the application that serves it."""

from collections.abc import Callable, Hashable

from flask import Flask, current_app

from queued.client.queue import Queue
from queued.web.availability import Availability
from queued.web.cache import Cache, Cached, T


def attach(app: Flask, queue: Queue) -> None:
    app.extensions.update(queue=queue, cache=Cache(), availability=Availability(queue))


def queue() -> Queue:
    client: Queue = current_app.extensions["queue"]
    return client


def cache() -> Cache:
    reports: Cache = current_app.extensions["cache"]
    return reports


def check_database() -> None:
    """Raise a DatabaseError within seconds, unless the database answers."""
    current_app.extensions["availability"].check()


def cached(key: Hashable, read: Callable[[], T]) -> Cached[T]:
    return cache().get(key, read)
