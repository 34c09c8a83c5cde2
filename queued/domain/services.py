"""Says where services come from, and finds the id of code that `@service` has decorated.

A worker reads the sources without pydantic. A decorated class or function also checks its payloads.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, Never, Protocol, TypeAlias, TypeVar

from queued.errors import InvalidInput
from queued.payloads.values import check_name


@dataclass(frozen=True, repr=False)
class ServiceSource:
    """Holds the keys of a `[services."NAME"]` section that say which code to run."""

    target: str | None
    command: list[str] | None
    args: dict[str, Any]
    steps: tuple[str, ...] = ()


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


# Is given a payload and its JSON text, and raises InvalidInput unless the service accepts it.
PayloadCheck = Callable[[object, str], None]


class _Decorated(NamedTuple):
    """Holds a decorated class or function, which keeps its `id()` from being used again."""

    target: object
    models: list[str]
    check: PayloadCheck


_decorated: dict[int, _Decorated] = {}


def remember(target: object, model: str, check: PayloadCheck) -> None:
    known = _decorated.setdefault(id(target), _Decorated(target, [], check))
    if model not in known.models:
        known.models.append(model)


def service_id(given: object, what: str) -> str:
    """Return the id that was given as text, or that of a decorated class or function."""
    return _find(given).models[0] if callable(given) else check_name(given, what)


def check_payload(given: object, payload: object, text: str | None) -> None:
    """Refuse a payload that the service would refuse. Nothing is known about a text id."""
    if callable(given):
        known = _find(given)
        try:
            known.check(payload, text or "{}")
        except InvalidInput as error:
            raise InvalidInput(f'service "{known.models[0]}": {error}') from None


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
TakesAnything: TypeAlias = str | type[_Runs[Payload]] | _Takes[Payload]
TakesNothing: TypeAlias = (
    _FunctionWithoutPayload | type[_ExecutesWithoutPayload] | _Takes[dict[str, Any]]
)
