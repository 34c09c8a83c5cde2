import json
import os
from pathlib import Path

import dj_database_url
import django

BASE_DIR = Path(__file__).resolve().parent.parent
SECRET_KEY = "only-for-tests"
ALLOWED_HOSTS = ["127.0.0.1", "shop.example.com"]
ROOT_URLCONF = "mysite.urls"
LOGIN_URL = "/sign-in/"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": dj_database_url.parse(os.environ["DATABASE_URL"])}
if DATABASES["default"]["ENGINE"].endswith("mysql"):  # The user may create only such names.
    DATABASES["default"]["TEST"] = {"NAME": DATABASES["default"]["NAME"] + "_test"}
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "queued.django",
    "shop",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
QUEUED = {"processor": {"poll_interval": "1h"}, "defaults": {"backoff": 0}}
if django.VERSION >= (6,):
    TASKS = {"default": {"BACKEND": "queued.django.Backend"}}

if (BASE_DIR / "overrides.json").exists():
    overrides = json.loads((BASE_DIR / "overrides.json").read_text())
    DATABASES["default"] |= overrides.pop("default_database", {})
    globals().update(overrides)
