"""The queue and the cache of the application that serves the current request."""

from flask import Flask, current_app

from queued.client.queue import Queue
from queued.web.cache import Cache


def attach(app: Flask, queue: Queue) -> None:
    app.extensions.update(queue=queue, cache=Cache())


def queue() -> Queue:
    client: Queue = current_app.extensions["queue"]
    return client


def cache() -> Cache:
    reports: Cache = current_app.extensions["cache"]
    return reports
