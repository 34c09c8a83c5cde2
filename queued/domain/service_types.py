"""Describes, for type checkers, what may stand for a service in `add` and its relatives.

Each of those methods has one overload for each of the four kinds of service at the end.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any, Never, Protocol, TypeAlias, TypeVar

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
