import os
from contextlib import contextmanager

import django
from asgiref.sync import SyncToAsync
from django.db import close_old_connections


def set_up():
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")
    django.setup()


@contextmanager
def fresh_connections(task):
    """As Django does around a request: drop connections that are broken or too old."""
    close_old()
    try:
        yield
    finally:
        close_old()


def close_old():
    close_old_connections()
    # An async service's queries run on this other thread, which has connections of its own.
    SyncToAsync.single_thread_executor.submit(close_old_connections).result()
