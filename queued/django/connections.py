"""Keeps what a task does to Django's connections from the next task, and drops old connections."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from django.db import Error, connections
from django.db.backends.signals import connection_created

from queued.errors import QueuedError
from queued.services.task import task_here
from queued.store.backends.connection_state import ConnectionState, state_of

# A busy worker connects anew this often, so that it follows a failover or a new password.
_LONGEST_KEPT = 60.0

_this_thread = threading.local()


class _Tracker:
    """Follows one of Django's connections, through each driver connection that it opens."""

    def __init__(self, wrapper: Any) -> None:
        self._is_used = True
        self._wrapper = wrapper
        self._state: ConnectionState | None = None
        wrapper.create_cursor = partial(self._create_cursor, wrapper.create_cursor)
        self._settings = _settings_of(wrapper)
        if _is_kept(wrapper):
            wrapper.ensure_connection = partial(self._ensure_connection, wrapper.ensure_connection)
        if _has_pool(wrapper):
            wrapper.close = partial(self._return_to_pool, wrapper.close)

    def state(self, *, keep: bool = True) -> ConnectionState:
        """Return the open connection's state as first read or, without `keep`, as it is now."""
        wrapper, state = self._wrapper, self._state
        if not (keep and state and state.connection is wrapper.connection):
            with wrapper.wrap_database_errors:
                state = state_of(wrapper.vendor, wrapper.connection)
            self._settings = _settings_of(wrapper)
        self._state = state if keep else None
        return state

    def lend(self) -> None:
        self.state().lend()
        # A task that expects a new connection may go straight to the driver's.
        self._is_used = _is_kept(self._wrapper)

    def reset(self) -> None:
        """Make the connection as it was when it had just been opened, or else close it."""
        wrapper, state = self._wrapper, self._state
        if self._is_used and state and state.connection is wrapper.connection:
            if not _try_reset(state):
                wrapper.close()
            elif state.drops_set_up:
                connection_created.send(sender=type(wrapper), connection=wrapper)
            self._is_used = False

    def _create_cursor(self, create_cursor: Callable[..., Any], name: str | None = None) -> Any:
        self._is_used = True
        return create_cursor(name)

    def _ensure_connection(self, ensure_connection: Callable[[], None]) -> None:
        """Connect anew if a task has changed the settings, as to choose its tenant's database."""
        wrapper = self._wrapper
        if not wrapper.in_atomic_block and self._settings != _settings_of(wrapper):
            self._settings = _settings_of(wrapper)
            wrapper.close()
        ensure_connection()

    def _return_to_pool(self, close: Callable[[], None]) -> None:
        state, self._state = self._state, None
        if state and state.connection is self._wrapper.connection and not _try_reset(state):
            state.connection.close()  # The pool then replaces it.
        close()


def track_connections() -> None:
    """Have each connection that a task opens remembered, once the project has set it up."""
    connection_created.disconnect(_on_connected)
    connection_created.connect(_on_connected)


def keep_connections() -> Callable[[], None]:
    """Keep the connections that this thread would close after each task. Return how to close them.

    They are reset after each task, as those with a `CONN_MAX_AGE` are.
    """
    _this_thread.keeps_connections = True
    return _close_kept


def _close_kept() -> None:
    for wrapper in filter(_is_kept, _outside_transactions()):
        with suppress(Error):
            wrapper.close()


def _is_kept(wrapper: Any) -> bool:
    # Another package's backend may remember something about its session, which a reset would undo.
    is_djangos = type(wrapper).__module__.startswith("django.")
    would_close = wrapper.settings_dict["CONN_MAX_AGE"] == 0 and not _has_pool(wrapper)
    return would_close and is_djangos and hasattr(_this_thread, "keeps_connections")


def state_of_connection(wrapper: Any, *, keep: bool) -> ConnectionState:
    """Return an open connection's state from before any task or, without `keep`, as it is now."""
    return _tracker_of(wrapper).state(keep=keep)


def _tracker_of(wrapper: Any) -> _Tracker:
    tracker: _Tracker = vars(wrapper).get("queued_tracker") or _Tracker(wrapper)
    wrapper.queued_tracker = tracker
    return tracker


def lend_connections() -> None:
    """Get this thread's connections ready for a task, and close those that are broken or old."""
    for wrapper in _outside_transactions():
        wrapper.close_if_unusable_or_obsolete()
        try:
            _lend(wrapper)
        except Error:  # It was lost while idle.
            wrapper.close()


def reset_connections() -> None:
    """Undo what a task has done to this thread's connections. Its outcome does not depend on it."""
    for wrapper in _outside_transactions():
        try:
            wrapper.close_if_unusable_or_obsolete()
            if tracker := vars(wrapper).get("queued_tracker"):
                tracker.reset()
        except Exception:
            logging.getLogger("queued").exception("A connection could not be reset after a task")
            del connections[wrapper.alias]


def close_connections() -> None:
    """Close the connections of a thread that ends with its task, whose outcome stands."""
    try:
        connections.close_all()
    except Exception:
        logging.getLogger("queued").exception("A connection could not be closed after a task")


def open_blocks() -> list[Any]:
    """Return this thread's open atomic blocks, the innermost last."""
    return [block for wrapper in _wrappers() for block in wrapper.atomic_blocks]


def has_other_blocks(expected: list[Any]) -> bool:
    return any(block not in expected for block in open_blocks())


def refuse_open_blocks(expected: list[Any]) -> None:
    """Roll back the atomic blocks that a service has left open, in which later tasks would run."""
    if left_open := [block for block in open_blocks() if block not in expected]:
        error = QueuedError(
            "the service left an atomic block open, so its writes were rolled back; "
            "use `with transaction.atomic():`"
        )
        for block in reversed(left_open):
            block.__exit__(type(error), error, None)
        raise error


def _on_connected(connection: Any, **_: object) -> None:
    if _is_kept(connection) and (connection.close_at or 0) <= monotonic():
        connection.close_at = monotonic() + _LONGEST_KEPT
        connection.health_check_enabled = True
    if task_here():
        _lend(connection)


def _lend(wrapper: Any) -> None:
    outlives_task = wrapper.settings_dict["CONN_MAX_AGE"] != 0 or _has_pool(wrapper)
    if wrapper.connection is not None and (outlives_task or _is_kept(wrapper)):
        _tracker_of(wrapper).lend()


def _try_reset(state: ConnectionState) -> bool:
    try:
        state.take_back()
        return state.reset()
    except Exception:  # The connection is broken, and may be of any driver.
        return False


def _settings_of(wrapper: Any) -> dict[str, Any]:
    return {**wrapper.settings_dict, "OPTIONS": dict(wrapper.settings_dict["OPTIONS"])}


def _has_pool(wrapper: Any) -> bool:
    return bool(wrapper.settings_dict["OPTIONS"].get("pool"))


def _wrappers() -> list[Any]:
    return [] if asyncio._get_running_loop() else list(connections.all(initialized_only=True))


def _outside_transactions() -> list[Any]:
    return [wrapper for wrapper in _wrappers() if not wrapper.in_atomic_block]
