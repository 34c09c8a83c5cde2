"""Gives each task context variables of its own, so that what it sets ends with it.

A service's constructor, and an import that a task makes, run only once. They therefore run apart
from that task, and what they set is kept for all later ones.
"""

import decimal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context, ContextVar, copy_context
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import Any, TypeVar

from queued.services.context import running

T = TypeVar("T")
# Context variables, each with the value that it is to have.
Variables = Mapping[ContextVar[Any], Any]
# Reads state that is visible on one thread only, and returns how to set it on another.
SaveThreadState = Callable[[], Callable[[], None]]

_baseline: ContextVar["Baseline | None"] = ContextVar("queued.baseline", default=None)
_keeping = threading.Lock()


class Baseline:
    """Holds the context variables from which tasks start: at first, those of its maker."""

    __slots__ = ("_context", "_restore_thread_state", "_save_thread_state", "changes")

    def __init__(self, save_thread_state: SaveThreadState | None = None) -> None:
        # What constructors and imports have set since it was made.
        self.changes: Variables = {}
        self._context = copy_context()
        self._save_thread_state = save_thread_state
        self._restore_thread_state = save_thread_state() if save_thread_state else None

    def new_context(self) -> Context:
        """Return a context for one task, to be used on the calling thread."""
        context = self._context.copy()
        context.run(self._enter)
        return context

    def _enter(self) -> None:
        # The decimal context is changed in place, so a copy of its variable is not enough.
        decimal.setcontext(decimal.getcontext().copy())
        if self._restore_thread_state:
            self._restore_thread_state()
        _baseline.set(self)

    def set_up(self, call: Callable[[], object]) -> Variables:
        """Make a call in a new context, and keep what it sets for the tasks that start later."""
        context = self.new_context()
        context.run(_baseline.set, None)  # What it imports is part of the same change.
        context.run(running.set, running.get())
        changes = context.run(_changes_by, call)
        if changes:
            with _keeping:
                changed = self._context.copy()
                changed.run(apply, changes)
                self._context = changed
                self.changes = {**self.changes, **changes}
                if self._save_thread_state:
                    self._restore_thread_state = context.run(self._save_thread_state)
        return changes

    def catch_up(self, changes: Variables) -> None:
        """Give the changes of `set_up` to the running task, which had started before them."""
        apply(changes)
        if changes and self._restore_thread_state:
            self._restore_thread_state()


def run_isolated(function: Callable[..., T], /, *args: Any) -> T:
    """Call a function in a copy of the caller's context, which gets only the lasting changes."""
    baseline = Baseline()
    try:
        return baseline.new_context().run(function, *args)
    finally:
        if baseline.changes:
            keep(baseline.changes)


def set_up(call: Callable[[], object]) -> Variables:
    """Make a call whose changes are meant for all tasks, and return those changes."""
    baseline = _baseline.get()
    if baseline is None:
        call()
        return {}
    changes = baseline.set_up(call)
    baseline.catch_up(changes)
    return changes


def keep(changes: Variables) -> None:
    """Set variables here, and also for later tasks if a task is running."""
    set_up(lambda: apply(changes))


def catch_up(changes: Variables) -> None:
    """Give the running task what `set_up` has changed in another task."""
    if baseline := _baseline.get():
        baseline.catch_up(changes)


def apply(changes: Variables) -> None:
    """Set variables in the current context."""
    for variable, value in changes.items():
        variable.set(value.copy() if isinstance(value, decimal.Context) else value)


def _changes_by(call: Callable[[], object]) -> Variables:
    decimal_settings = _decimal_settings()
    before = copy_context()
    call()
    if _decimal_settings() != decimal_settings:
        decimal.setcontext(decimal.getcontext().copy())  # A new object shows as a change.
    after = copy_context()
    return {key: after[key] for key in after if key not in before or before[key] is not after[key]}


def _decimal_settings() -> str:
    settings = decimal.getcontext().copy()
    settings.clear_flags()
    return repr(settings)


class _LateImportFinder:
    """Finds modules as Python does, and runs those that a task imports through `set_up`."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if _baseline.get() else None
        if spec and isinstance(loader := spec.loader, SourceFileLoader | SourcelessFileLoader):
            # Each module has a loader of its own.
            def exec_module(module: ModuleType) -> None:
                del vars(loader)["exec_module"]
                set_up(lambda: loader.exec_module(module))

            vars(loader)["exec_module"] = exec_module
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), _LateImportFinder)
