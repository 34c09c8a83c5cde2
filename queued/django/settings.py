"""Makes queued's configuration from Django's settings."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.module_loading import import_string

from queued.errors import ConfigError, suggest
from queued.payloads.values import MAX_INTEGER
from queued.store.backends import django_databases

if TYPE_CHECKING:
    from queued.config import Config

SERVICE_MODULES = ("tasks", "services")
# The run_category of Django's "default" queue. queued's own "default" keeps its order.
DEFAULT_QUEUE_CATEGORY = "django.tasks"

_WRITE_LOCK_SECONDS = 30


def given_settings() -> dict[str, Any]:
    """Return a copy of the setting QUEUED."""
    given = getattr(settings, "QUEUED", {})
    if not isinstance(given, Mapping):
        raise ConfigError('QUEUED must be a dictionary, as in {"processor": {"workers": 8}}')
    return dict(given)


def database_alias() -> str:
    alias = given_settings().get("database", DEFAULT_DB_ALIAS)
    if not isinstance(alias, str) or alias not in settings.DATABASES:
        # The value is left out, since it may be a URL with a password.
        remedy = suggest(str(alias), settings.DATABASES) or f"; use one of {[*settings.DATABASES]}"
        raise ConfigError(f'QUEUED["database"] is not an alias in DATABASES{remedy}')
    return alias


def read_config() -> Config:
    """Check QUEUED, and complete it with the database as Django's settings stand."""
    from pydantic import ValidationError

    from queued.config import Config
    from queued.config.loading import explain

    given = given_settings()
    given.pop("database", None)
    if "database_url" in given:
        raise ConfigError(
            'QUEUED takes no database_url: the database is Django\'s. Remove it, or set "database" '
            "to another alias in DATABASES"
        )
    connection = connections[database_alias()]
    zone = settings.TIME_ZONE or "UTC"
    given = _with_zone(given, zone)
    try:
        given["database_url"] = django_databases.url_of(connection, given.get("schema"))
        config = Config.model_validate(_with_default_queue(given) if has_backend() else given)
    except ValidationError as error:
        problems = (f"QUEUED: {explain(problem)}" for problem in error.errors())
        raise ConfigError("\n".join(problems)) from None
    except ConfigError as error:
        raise ConfigError(f"QUEUED: {error}") from None
    folder = Path(getattr(settings, "BASE_DIR", "")).absolute()
    config.set_origin(
        _settings_file() or folder / "settings", folder, "queued.django.worker:Django", zone
    )
    return config


def load_settings() -> Config:
    """Do as `read_config`, in a process in which importing the settings may yet fail."""
    try:
        return read_config()
    except ConfigError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ConfigError(f"cannot load Django's settings: {cause}") from None


def has_backend() -> bool:
    """Tell whether any entry of TASKS is queued's."""
    for entry in getattr(settings, "TASKS", {}).values():
        with contextlib.suppress(ImportError, KeyError):  # Django or a system check reports it.
            if hasattr(import_string(entry["BACKEND"]), "is_queued"):
                return True
    return False


def wait_for_write_lock() -> None:
    """Make Django's transactions on SQLite wait for the write lock, unless the project has chosen.

    Otherwise one that reads and then writes fails at once whenever a processor has written.
    """
    with contextlib.suppress(ConfigError):  # A system check reports it.
        connection = connections[database_alias()]
        if django_databases.is_file(connection):
            options = connection.settings_dict["OPTIONS"]
            options.setdefault("transaction_mode", "IMMEDIATE")
            options.setdefault("timeout", _WRITE_LOCK_SECONDS)


def _with_zone(given: dict[str, Any], zone: str) -> dict[str, Any]:
    """Give this zone to each schedule, and each category with windows, that names none."""

    def completed(entry: object) -> object:
        if isinstance(entry, Mapping) and entry.keys() & {"cron", "windows"}:
            return {"timezone": zone, **entry}
        return entry

    return given | {
        section: {name: completed(entry) for name, entry in entries.items()}
        for section in ("schedules", "categories")
        if isinstance(entries := given.get(section), Mapping)
    }


def _with_default_queue(given: dict[str, Any]) -> dict[str, Any]:
    """Let the tasks of Django's default queue run side by side, unless they have other settings."""
    categories = given.get("categories", {})
    own = categories.get(DEFAULT_QUEUE_CATEGORY, {}) if isinstance(categories, Mapping) else None
    if not isinstance(own, Mapping) or str(own.get("on_error")).lower() in ("wait", "hold"):
        return given
    entry = {"concurrency": MAX_INTEGER, **own}
    return given | {"categories": {**categories, DEFAULT_QUEUE_CATEGORY: entry}}


def _settings_file() -> Path | None:
    file = getattr(sys.modules.get(settings.SETTINGS_MODULE or ""), "__file__", None)
    return Path(file).absolute() if file else None
