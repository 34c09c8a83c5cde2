"""One service, and how each step of a task calls it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from queued.model.errors import ConfigError
from queued.model.trial import CLEANUP, COMPLETED, RUN
from queued.services.payloads import payload_reader
from queued.services.task import Task

Step = Callable[[Task], Any]


def describe(target: Any) -> str:
    if hasattr(target, "__qualname__"):
        return f"{target.__module__}:{target.__qualname__}"
    return str(target)


class Service:
    def __init__(
        self,
        model: str,
        target: Any,
        declared: dict[str, Any] | None = None,
        args: dict[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.target = target
        self.declared = declared or {}
        self._args = args or {}
        self._steps: dict[str, Step] | None = None
        self._entry = next((name for name in ("execute", RUN) if hasattr(target, name)), None)
        if self._entry is None and (inspect.isclass(target) or not callable(target)):
            raise ConfigError(
                f'service "{model}": {describe(target)} needs a method execute(payload) or '
                "run(task), or must be a function"
            )
        hooks = {"has_completed": COMPLETED, "has_cleanup": CLEANUP}
        self.options = self.declared | {key: True for key in hooks if hasattr(target, hooks[key])}

    def false_is_failure(self, step: str) -> bool:
        return step == COMPLETED or (step == RUN and self._entry == RUN)

    def call(self, step: str, task: Task) -> Any:
        """Builds the service on first use. An async step returns its awaitable."""
        if self._steps is None:
            self._steps = self._build()
        return self._steps[step](task) if step in self._steps else None

    def _build(self) -> dict[str, Step]:
        if self._entry is None:
            return {RUN: _with_payload(self.target, self._args)}
        instance = self.target(**self._args) if inspect.isclass(self.target) else self.target
        steps = {
            name: getattr(instance, name)
            for name in (RUN, COMPLETED, CLEANUP)
            if hasattr(instance, name)
        }
        if self._entry != RUN:
            steps[RUN] = _with_payload(instance.execute, {})
        return steps


def _with_payload(function: Callable[..., Any], args: dict[str, Any]) -> Step:
    parameters = inspect.signature(function).parameters.values()
    first = next((each for each in parameters if each.name not in args), None)
    call = partial(function, **args) if args else function
    if first is None:
        return lambda task: call()
    read = payload_reader(function, first)
    return lambda task: call(read(task))
