"""Both backends' settings. The environment chooses one, and the database."""

import os

import dj_database_url

_APP, _BACKEND = {
    "queued": ("queued.django", "queued.django.Backend"),
    "django-tasks-db": ("django_tasks_db", "django_tasks_db.DatabaseBackend"),
}[os.environ["BENCH_BACKEND"]]

BASE_DIR = os.environ["BENCH_FOLDER"]
SECRET_KEY = "only-for-benchmarks"
INSTALLED_APPS = [_APP, "benchmarks.django_site"]
TASKS = {"default": {"BACKEND": _BACKEND}}
# Unless Django's default is asked for, neither worker should have to connect anew for each task.
_MAX_AGE = 0 if os.environ.get("BENCH_DEFAULT_AGE") else None
DATABASES = {"default": dj_database_url.config(conn_max_age=_MAX_AGE)}
