"""Provides the dashboard and the metrics, as a WSGI application."""

from importlib.util import find_spec

from queued.errors import QueuedError

if not all(map(find_spec, ("flask", "prometheus_client", "waitress"))):
    raise QueuedError(
        "the dashboard needs the extra `web`; in queued's folder, run: pip install '.[web]'"
    )

from queued.web.app import create_app

__all__ = ["create_app"]
