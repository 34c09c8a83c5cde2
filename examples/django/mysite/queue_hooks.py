import os
from contextlib import contextmanager

import django
from django.db import close_old_connections


def set_up():
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")
    django.setup()


@contextmanager
def fresh_connections(task):
    """As Django does around a request: drop connections that are broken or too old."""
    close_old_connections()
    try:
        yield
    finally:
        close_old_connections()
