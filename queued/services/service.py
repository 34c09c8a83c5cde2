"""One service, and how each step of a task calls it."""

import inspect
from collections.abc import Callable
from functools import partial
from inspect import Parameter
from typing import Any

from queued.model.errors import ConfigError
from queued.model.trial import CLEANUP, COMPLETED, RUN
from queued.services.payloads import payload_reader, signature_of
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
            raise self._refusal("needs a method execute(payload) or run(task), or to be a function")
        hooks = {"has_completed": COMPLETED, "has_cleanup": CLEANUP}
        self.options = self.declared | {key: True for key in hooks if hasattr(target, hooks[key])}

    def check(self) -> None:
        """Refuse now what would fail, or silently do nothing, for every task."""
        if self._entry is None:
            function, args = self.target, self._args
        else:
            function, args = getattr(self.target, self._entry), {}
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise self._refusal("is a generator, which would never run; return instead of yield")
        try:
            if self._entry is None:
                _check_call(function, args, _payload_parameter(function, args))
            elif inspect.isclass(self.target):
                _check_call(self.target, self._args, None)
            elif self._args:
                raise TypeError("only a class or a function takes args")
        except TypeError as error:
            raise self._refusal(
                f"cannot be called: {error}; a function takes the whole payload as one argument, "
                f'and any other argument comes from args in [services."{self.model}"]'
            ) from None

    def _refusal(self, problem: str) -> ConfigError:
        return ConfigError(f'service "{self.model}": {describe(self.target)} {problem}')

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
        instance: Any = self.target(**self._args) if inspect.isclass(self.target) else self.target
        steps = {
            name: getattr(instance, name)
            for name in (RUN, COMPLETED, CLEANUP)
            if hasattr(instance, name)
        }
        if self._entry != RUN:
            steps[RUN] = _with_payload(instance.execute, {})
        return steps


def _payload_parameter(function: Callable[..., Any], args: dict[str, Any]) -> Parameter | None:
    parameters = signature_of(function).parameters.values()
    return next((p for p in parameters if p.name not in args and p.kind != p.VAR_KEYWORD), None)


def _goes_by_name(function: Callable[..., Any], payload: Parameter) -> bool:
    first = next(iter(signature_of(function).parameters))
    return payload.kind == payload.KEYWORD_ONLY or payload.name != first


def _check_call(target: Any, args: dict[str, Any], payload: Parameter | None) -> None:
    try:
        # Not what it wraps: a decorator may supply arguments of its own.
        outermost = signature_of(target, follow_wrapped=False)
    except ValueError:
        return  # A class written in C need not tell its signature.
    if payload is None:
        outermost.bind(**args)
    elif _goes_by_name(target, payload):
        outermost.bind(**args, **{payload.name: None})
    else:
        outermost.bind(None, **args)


def _with_payload(function: Callable[..., Any], args: dict[str, Any]) -> Step:
    call = partial(function, **args) if args else function
    if (payload := _payload_parameter(function, args)) is None:
        return lambda task: call()
    read = payload_reader(function, payload)
    if _goes_by_name(function, payload):
        return lambda task: call(**{payload.name: read(task)})
    return lambda task: call(read(task))
