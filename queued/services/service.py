"""Checks a service's class or function, and calls it for each phase of a task."""

from __future__ import annotations

import inspect
import threading
import typing
from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import ContextVar
from copy import deepcopy
from functools import cached_property, partial
from inspect import Parameter
from operator import attrgetter
from types import CoroutineType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from queued.domain.execution import CHILDREN_HOOK, CLEANUP, HOOK_FLAGS, RUN
from queued.errors import ConfigError
from queued.services import baseline
from queued.services.chunks import chunk_of
from queued.services.loop import run_to_its_end
from queued.services.payloads import is_plain, resolved, signature_of, undefined_type, validator
from queued.services.task import Task, context_of

if TYPE_CHECKING:
    from queued.store.database import Database

Step = Callable[[Task], Any]


_NEVER_OBJECTS = (str, bytes, int, float, bool, list, tuple, set)


def describe(target: Any) -> str:
    """Return a target's name as `module:name`, for messages."""
    if hasattr(target, "__qualname__"):
        return f"{target.__module__}:{target.__qualname__}"
    return str(target)


class Scope(NamedTuple):
    """Holds what a framework does on a task's thread, before and after the around_task hook."""

    begin: Callable[[], None]
    # It does not raise.
    finish: Callable[[], None]


class ListsItsSteps:
    """Marks a target that has a method for every hook, and whose `steps` says which are in use."""

    steps: list[str]


class Service:
    """Wraps the class, instance or function that runs the tasks of one model."""

    scope: Scope | None = None

    def __init__(
        self,
        model: str,
        target: Any,
        declared: dict[str, Any] | None = None,
        args: dict[str, Any] | None = None,
        *,
        copies_args: bool = True,
    ) -> None:
        self.model = model
        self.target = target
        self.declared = declared or {}
        self.takes_chunks = bool(self.declared.get("chunk"))
        self._args = args or {}
        self._copies_args = copies_args
        self._steps: dict[str, Step] | None = None
        # What the constructor has set, and whether a task's context has that.
        self._changes: baseline.Variables = {}
        self._has_changes = ContextVar("queued.has_changes", default=False)
        self._building = threading.Lock()
        self._entry = next((name for name in ("execute", RUN) if hasattr(target, name)), None)
        if self._entry is None and (inspect.isclass(target) or not callable(target)):
            raise self._config_error(
                "needs a method execute(payload) or run(task), or to be a function"
            )

    @property
    def options(self) -> dict[str, Any]:
        """Return what it declares, and which hooks it has."""
        hooks = [each for each in HOOK_FLAGS if _uses(self.target, each)]
        return self.declared | {HOOK_FLAGS[each]: True for each in hooks}

    def check(self) -> None:
        """Raise ConfigError if the service would fail, or silently do nothing, for every task."""
        from_args = f'args in [services."{self.model}"]'
        if self._entry is None:
            remedy = f"it is given the whole payload as one argument, and any other by {from_args}"
            self._check_step(self.target, self._args, remedy, takes_payload=True)
            return
        if inspect.isclass(self.target):
            try:
                check_arguments(self.target, **self._args)
            except TypeError as error:
                raise self._config_error(
                    f"cannot be built: {error}; its constructor is given {from_args}"
                ) from None
        elif self._args:
            raise self._config_error(
                f"is neither a class nor a function, so remove the {from_args}"
            )
        for name in self._entry, CHILDREN_HOOK, CLEANUP:
            if hasattr(self.target, name):
                takes_payload = name == "execute"
                remedy = f"write {name}(self, {'payload' if takes_payload else 'task'})"
                self._check_step(_method(self.target, name), {}, remedy, takes_payload)

    def _check_step(
        self, function: Any, args: dict[str, Any], remedy: str, takes_payload: bool
    ) -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise self._config_error(
                "is a generator, which would never run; return instead of yield"
            )
        try:
            if not takes_payload:
                check_arguments(function, None)
            elif (payload := _payload_parameter(function, args)) is None:
                if not args and signature_of(function).parameters:
                    raise TypeError("the payload's keys are not passed as keywords")
                check_arguments(function, **args)
                if self.takes_chunks:
                    raise ConfigError("with chunk, it needs a parameter for the list of payloads")
            else:
                if _goes_by_name(function, payload):
                    check_arguments(function, **args, **{payload.name: None})
                else:
                    check_arguments(function, None, **args)
                payload_type(function, payload, self._takes_lists)
        except (TypeError, ValueError, ConfigError) as error:
            cause = error if isinstance(error, ConfigError) else f"{error}; {remedy}"
            raise self._config_error(f"cannot be called: {cause}") from None

    def _config_error(self, problem: str) -> ConfigError:
        return ConfigError(f'service "{self.model}": {describe(self.target)} {problem}')

    @property
    def _takes_lists(self) -> bool:
        """Tell whether its main code is given a list. A command makes its own."""
        return self.takes_chunks and not isinstance(self.target, ListsItsSteps)

    @cached_property
    def async_steps(self) -> set[str]:
        """Return the phases that are written with `async def`."""
        names = {RUN: self._entry or "__call__", CHILDREN_HOOK: CHILDREN_HOOK, CLEANUP: CLEANUP}
        functions = {step: getattr(self.target, name, None) for step, name in names.items()}
        if self._entry is None and inspect.iscoroutinefunction(self.target):
            return {RUN}
        return {step for step, each in functions.items() if inspect.iscoroutinefunction(each)}

    def payload_type(self) -> Any:
        """Return the type as which its main code is given the payload, or None if it is not."""
        if self._entry == RUN:
            return Task
        function = _method(self.target, self._entry) if self._entry else self.target
        payload = _payload_parameter(function, {} if self._entry else self._args)
        return payload and payload_type(function, payload, self._takes_lists)

    def result_function(self) -> Any:
        """Return the function whose value becomes the task's result."""
        if self.takes_chunks or _uses(self.target, CHILDREN_HOOK):
            return None  # That has a list of results, or either step's value may be the one.
        return _method(self.target, self._entry) if self._entry else self.target

    def false_is_failure(self, step: str) -> bool:
        return step == CHILDREN_HOOK or (step == RUN and self._entry == RUN)

    def call(self, step: str, task: Task) -> Any:
        """Call one phase, building the service on first use. An async one returns an awaitable."""
        if self._steps is None:
            with self._building:
                self._steps = self._steps or self._set_up()
        if self._changes and not self._has_changes.get():
            baseline.catch_up(self._changes)
        value = self._steps[step](task) if step in self._steps else None
        return run_to_its_end(value, context_of(task)) if type(value) is CoroutineType else value

    def _set_up(self) -> dict[str, Step]:
        """Build the service, and keep the context variables that this sets for all tasks."""
        steps: dict[str, Step] = {}
        if changes := baseline.set_up(lambda: steps.update(self._build())):
            self._changes = {**changes, self._has_changes: True}
            baseline.keep({self._has_changes: True})
        return steps

    def _build(self) -> dict[str, Step]:
        if self._entry is None:
            return {
                RUN: _with_payload(self.target, self._args, self._takes_lists, self._copies_args)
            }
        instance: Any = self.target(**self._args) if inspect.isclass(self.target) else self.target
        hooks = (name for name in (CHILDREN_HOOK, CLEANUP) if hasattr(instance, name))
        steps = {name: getattr(instance, name) for name in hooks}
        if self._entry != RUN:
            steps[RUN] = _with_payload(instance.execute, {}, self._takes_lists)
        elif self._takes_lists:
            steps[RUN] = lambda task: instance.run(chunk_of(task).arguments(lambda each: each))
        else:
            steps[RUN] = instance.run
        return steps


class Framework(Protocol):
    """Says what a web framework's integration does for the processes that run services.

    It sets the framework up when it is made, which is before any hook or service is imported.
    """

    def adapt(self, service: Service) -> Service:
        """Return a service that looks after the framework's connections around each call."""

    def adapt_hook(self, around_task: Callable[[Task], Any]) -> Callable[[Task], Any]:
        """Return a hook that finds those connections usable."""

    @staticmethod
    def save_thread_state() -> Callable[[], None]:
        """Return a function that gives another thread the framework's settings of this one."""

    @staticmethod
    def keep_connections() -> Callable[[], None]:
        """Keep this thread's connections from task to task. Return how to close them when idle."""

    @staticmethod
    def database(url: str, schema: str | None) -> Database:
        """Return the database on which a transactional service's transaction is the framework's."""


def _uses(target: Any, hook: str) -> bool:
    return hook in target.steps if isinstance(target, ListsItsSteps) else hasattr(target, hook)


def payload_type(
    function: Callable[..., Any], parameter: inspect.Parameter, in_list: bool = False
) -> Any:
    """Resolve the annotation of the parameter that receives the payload, or a list of them."""
    try:
        wanted = resolved(parameter.annotation, function, Task=Task)
    except (NameError, AttributeError) as error:
        raise undefined_type(error) from None
    if in_list:
        wanted = _item_type(wanted, parameter)
    if (kind := typing.get_origin(wanted) or wanted) in _NEVER_OBJECTS:
        raise ConfigError(
            f'its argument "{parameter.name}" is given the whole payload, which is a JSON object '
            f"and never {kind.__name__}; annotate it as dict, or as a dataclass"
            + (", or give the service a chunk" if kind is list and not in_list else "")
        )
    return wanted


def _item_type(wanted: Any, parameter: inspect.Parameter) -> Any:
    if wanted in (Parameter.empty, Any, object):
        return Any
    if (typing.get_origin(wanted) or wanted) not in (list, Sequence, Collection, Iterable):
        raise ConfigError(
            f'with chunk, its argument "{parameter.name}" is given a list; annotate it as '
            "list[dict], list[Task], or a list of a dataclass"
        )
    return next(iter(typing.get_args(wanted)), Any)


def payload_reader(
    function: Callable[..., Any], parameter: inspect.Parameter, in_list: bool = False
) -> Callable[[Task], Any]:
    """Return the function that makes this parameter's argument from a task."""
    if (wanted := payload_type(function, parameter, in_list)) is Task:
        return lambda task: task
    if is_plain(wanted):
        return attrgetter("payload")
    validate = validator(wanted)
    return lambda task: validate((task.payload and context_of(task).row.payload) or "{}")


def _payload_parameter(function: Callable[..., Any], args: dict[str, Any]) -> Parameter | None:
    parameters = signature_of(function).parameters.values()
    return next((p for p in parameters if p.name not in args and p.kind != p.VAR_KEYWORD), None)


def _goes_by_name(function: Callable[..., Any], payload: Parameter) -> bool:
    first = next(iter(signature_of(function).parameters))
    return payload.kind == payload.KEYWORD_ONLY or payload.name != first


def _method(target: Any, name: str) -> Any:
    """Return the method with the signature that it has on an instance, without building one."""
    method = getattr(target, name)
    is_unbound = inspect.isclass(target) and not (
        inspect.ismethod(method) or isinstance(inspect.getattr_static(target, name), staticmethod)
    )
    return MethodType(method, target) if is_unbound and callable(method) else method


def check_arguments(target: Any, /, *positional: Any, **named: Any) -> None:
    """Raise TypeError if the target does not accept these arguments."""
    try:
        # Check the wrapper, not what it wraps: a decorator may supply arguments of its own.
        outermost = signature_of(target, follow_wrapped=False)
    except ValueError:
        return  # A class written in C need not tell its signature.
    outermost.bind(*positional, **named)


def _with_payload(
    function: Callable[..., Any], args: dict[str, Any], in_list: bool, copies: bool = False
) -> Step:
    """Bind a function's arguments. With `copies`, a call cannot change those of the next."""

    def with_copies(*positional: Any, **named: Any) -> Any:
        return function(*positional, **named, **deepcopy(args))

    call = partial(function, **args) if args else function
    if copies and any(isinstance(value, dict | list | set) for value in args.values()):
        call = with_copies
    if (payload := _payload_parameter(function, args)) is None:
        return lambda task: call()
    read_one = payload_reader(function, payload, in_list)
    read = (lambda task: chunk_of(task).arguments(read_one)) if in_list else read_one
    if _goes_by_name(function, payload):
        return lambda task: call(**{payload.name: read(task)})
    return lambda task: call(read(task))
