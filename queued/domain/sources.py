"""Describes where services come from, in a form that a worker can read without pydantic."""

from dataclasses import dataclass, field
from typing import Any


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
