"""Finds out what an application's Engine passes to a driver that queued cannot use itself.

The Engine's URL tells only a part. An SSLContext or a rotating password is in `connect_args`, or is
set by an event listener.
"""

import contextlib
from contextvars import ContextVar
from typing import Any

from sqlalchemy import Engine, event

from queued.errors import ConfigError

_is_asking = ContextVar("is_asking", default=False)


class _Interrupted(Exception):
    """Stops an Engine just before it connects, and holds the driver's keyword arguments."""


def connect_arguments(engine: Engine) -> dict[str, Any]:
    """Return the keyword arguments with which an Engine would call its driver now."""
    if not event.contains(engine, "do_connect", _interrupt):
        event.listen(engine, "do_connect", _interrupt)
    asking = _is_asking.set(True)
    # A copy of the pool has no connection to lend, so it must make one.
    with contextlib.suppress(Exception):
        try:
            engine.pool.recreate().connect().invalidate()
        except _Interrupted as interrupted:
            return dict(interrupted.args[0])
        finally:
            _is_asking.reset(asking)
    raise ConfigError(
        f"queued cannot tell how this {engine.driver} Engine connects, or with which TLS options; "
        "give Queue a URL instead"
    )


def _interrupt(_dialect: object, _record: object, _positional: object, keywords: object) -> None:
    if _is_asking.get():
        raise _Interrupted(keywords)
