"""Says where services come from, and finds the id of code that `@service` has decorated.

A worker reads the sources without pydantic. A decorated class or function also checks its payloads.
"""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, Never, Protocol, TypeAlias, TypeGuard, TypeVar

from queued.errors import InvalidInput
from queued.payloads.values import check_name, load_object


@dataclass(frozen=True, repr=False)
class ServiceSource:
    """Holds the keys of a `[services."NAME"]` section that say which code to run."""

    target: str | None
    command: list[str] | None
    args: dict[str, Any]
    steps: tuple[str, ...] = ()
    chunk: int | None = None
    env: dict[str, str] = field(default_factory=dict)
    # If the command is resident: after how many tasks its process is replaced.
    max_tasks: int | None = None


@dataclass(frozen=True)
class Sources:
    """Lists all that has to be imported to load a configuration's services and hooks."""

    folder: str
    imports: list[str]
    hooks: dict[str, str | None]
    services: dict[str, ServiceSource]
    entry_points: dict[str, str] = field(default_factory=dict)
    # The class that ties a worker to a web framework, as `module:name`. It is a `Framework`.
    framework: str | None = None


@dataclass(frozen=True)
class Supervision:
    """Holds how resident commands are looked after."""

    # How long a program may take to get ready, and after how long `on_slow` is told why it has not.
    timeout: float
    slow_after: float = 0.0
    on_slow: Callable[[str], None] | None = None
    max_memory: int | None = None
    # It is given a model and its hooks.
    on_hooks: Callable[[str, list[str]], None] = field(default=lambda model, hooks: None)


# Is given a payload and its JSON text, and raises InvalidInput unless the service accepts it.
PayloadCheck = Callable[[object, str], None]


class _Decorated(NamedTuple):
    """Holds a decorated class or function, which keeps its `id()` from being used again."""

    target: object
    models: list[str]
    check: PayloadCheck
    # The function whose return type is that of its result, if there is one.
    function: Callable[..., Any] | None


_decorated: dict[int, _Decorated] = {}


def remember(target: object, model: str, check: PayloadCheck, function: Any) -> None:
    known = _decorated.setdefault(id(target), _Decorated(target, [], check, function))
    if model not in known.models:
        known.models.append(model)


def service_id(given: object, what: str) -> str:
    """Return the id that was given as text, or that of a decorated class or function."""
    if is_django_task(given):
        return given.module_path
    return _find(given).models[0] if callable(given) else check_name(given, what)


def main_function(given: object) -> Callable[..., Any] | None:
    """Return the function whose return type a service's result has. A text id tells nothing."""
    if is_django_task(given):
        return given.func
    return _find(given).function if callable(given) else None


def is_django_task(given: object) -> "TypeGuard[DjangoTask]":
    return type(given) is not str and hasattr(given, "module_path") and hasattr(given, "func")


def check_payload(given: object, payload: object, text: str | None) -> None:
    """Refuse a payload that the service would refuse. Nothing is known about a text id."""
    try:
        if is_django_task(given):
            django_arguments(given, load_object(text, "payload"))
        elif callable(given):
            _find(given).check(payload, text or "{}")
    except InvalidInput as error:
        raise InvalidInput(f'service "{service_id(given, "model")}": {error}') from None


def django_arguments(
    task: "DjangoTask", payload: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return the arguments that a payload gives to a Django task, or raise InvalidInput."""
    args, kwargs = split_arguments(payload)
    try:
        function = inspect.signature(task.func, follow_wrapped=False)
        function.bind(*[None] * task.takes_context, *args, **kwargs)
    except TypeError as error:
        raise InvalidInput(
            f"the payload does not fit its function: {error}; the payload's keys are its keyword "
            'arguments, unless it is {"args": [...], "kwargs": {...}}'
        ) from None
    return args, kwargs


def split_arguments(payload: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Divide the payload of a Django task into positional and keyword arguments."""
    args, kwargs = payload.get("args", []), payload.get("kwargs", {})
    if payload.keys() - {"args", "kwargs"} or (type(args), type(kwargs)) != (list, dict):
        return [], dict(payload)
    return args, kwargs


def django_options(task: "DjangoTask") -> dict[str, Any]:
    """Return the options of `add` that a Django task has been given, by `@task` or `using`."""
    after = task.run_after
    own = {
        "run_category": None if task.queue_name == "default" else task.queue_name,
        "priority": int(task.priority) or None,
        "run_at": after,
    }
    return {**own, **getattr(task, "options", {})}


def _find(target: Callable[..., Any]) -> _Decorated:
    # Another decorator may stand above @service.
    inner = inspect.unwrap(target, stop=lambda each: id(each) in _decorated)
    name = getattr(target, "__qualname__", None) or f"this {type(target).__name__}"
    if (known := _decorated.get(id(inner))) is None:
        raise InvalidInput(
            f"{name} is not decorated with @service; decorate it, or give the service's id as text"
        )
    if len(known.models) > 1:
        ids = " and ".join(f'"{model}"' for model in sorted(known.models))
        raise InvalidInput(f"{name} has the ids {ids}; give one of them as text")
    return known


# The rest describes, for type checkers, what may stand for a service in `add` and its relatives.
# Each of those methods has one overload for each of the four kinds of service at the end.

Payload = TypeVar("Payload")
_Accepted = TypeVar("_Accepted", contravariant=True)
_Result = TypeVar("_Result", covariant=True)


class DjangoTask(Protocol):
    """Matches a task of `django.tasks`."""

    @property
    def func(self) -> Callable[..., Any]: ...
    @property
    def module_path(self) -> str: ...
    @property
    def takes_context(self) -> bool: ...
    @property
    def queue_name(self) -> str: ...
    @property
    def priority(self) -> int: ...
    @property
    def run_after(self) -> Any: ...


class _ExecutesFor(Protocol[_Accepted, _Result]):
    """Matches an instance of a service class that turns the payload into a result."""

    def execute(self, payload: _Accepted, /) -> _Result: ...


class _FunctionFor(Protocol[_Accepted, _Result]):
    """Matches a function that turns the payload into a result. `__code__` rules classes out."""

    @property
    def __code__(self) -> CodeType: ...

    def __call__(self, payload: _Accepted, /, *args: Any, **kwargs: Any) -> _Result: ...


class _Executes(Protocol[_Accepted]):
    """Matches an instance of a service class that is given the payload."""

    def execute(self, payload: _Accepted, /) -> object: ...


class _ExecutesWithoutPayload(Protocol):
    """Matches an instance of a service class whose `execute` needs no argument."""

    def execute(self) -> object: ...


class _Runs(Protocol[_Accepted]):
    """Matches an instance of a service class that is given the task."""

    def run(self, task: _Accepted, /) -> object: ...


class _Function(Protocol[_Accepted]):
    """Matches a function that is given the payload. The configuration's `args` fill the rest."""

    def __call__(self, payload: _Accepted, /, *args: Any, **kwargs: Any) -> object: ...


class _FunctionWithoutPayload(Protocol):
    """Matches a function that needs no argument. For mypy, `__code__` rules classes out."""

    @property
    def __code__(self) -> CodeType: ...

    def __call__(self) -> object: ...


# The second member matches nothing useful. It makes mypy infer the type from the service alone,
# without which it would not read a dict literal as a TypedDict.
Given: TypeAlias = Payload | Callable[[Payload], Never]

# One union would not do for these two, because pyright would match a class by its constructor.
ClassTaking: TypeAlias = type[_Executes[Payload]]
FunctionTaking: TypeAlias = _Function[Payload]
_Takes: TypeAlias = ClassTaking[Payload] | FunctionTaking[Payload]
# Its parameter is always `Task`, whose module imports this one.
TakesAnything: TypeAlias = (
    str
    | DjangoTask
    | type[_Runs[Payload]]
    | type[_Runs[list[Payload]]]
    | _Takes[Payload]
    | _Takes[list[Payload]]
)
TakesNothing: TypeAlias = (
    _FunctionWithoutPayload | type[_ExecutesWithoutPayload] | _Takes[dict[str, Any]]
)
# For `call`, which also has the type of the result.
Result = TypeVar("Result")
Returning: TypeAlias = type[_ExecutesFor[Payload, Result]] | _FunctionFor[Payload, Result]
ReturningLater: TypeAlias = Returning[Payload, Awaitable[Result]]
AnyService: TypeAlias = (
    str
    | DjangoTask
    | type[_Runs[Any]]
    | _Takes[list[Any]]
    | _FunctionWithoutPayload
    | type[_ExecutesWithoutPayload]
)
