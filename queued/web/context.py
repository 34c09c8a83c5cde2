"""Gives a request the queue and the cache of the application that serves it."""

from collections.abc import Callable, Hashable

from flask import Flask, current_app

from queued.client.queue import Queue
from queued.web.cache import Cache, Cached, T


def attach(app: Flask, queue: Queue) -> None:
    app.extensions.update(queue=queue, cache=Cache())


def queue() -> Queue:
    client: Queue = current_app.extensions["queue"]
    return client


def cache() -> Cache:
    reports: Cache = current_app.extensions["cache"]
    return reports


def cached(key: Hashable, read: Callable[[], T]) -> Cached[T]:
    # Connecting and creating the tables must not count as the report's cost, or a new queue
    # would look empty for a minute.
    queue().processors()
    return cache().get(key, read)
