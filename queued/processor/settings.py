"""Describes what a processor has been asked to do, and the settings that it goes by."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from queued.config.settings import ProcessorSettings, ScheduleSettings
from queued.domain.batch import ORDINARY, SHARED, WorkerKind
from queued.domain.rules import Rules
from queued.payloads.values import check_name


@dataclass(frozen=True)
class Options:
    """Holds the flags of `queue processor`."""

    name: str
    categories: Sequence[str] = ()
    workers: int | None = None
    stop_when_empty: bool = False
    max_tasks: int | None = None
    max_time: float | None = None
    wait_for_lock: bool = False
    quiet: bool = False
    reload: bool = False
    # The `logging` logger through which the application learns of final errors.
    error_logger: str | None = None


@dataclass(frozen=True, eq=False)
class Settings:
    """Holds what a processor goes by. A reload replaces it whole, so any thread may read it."""

    name: str
    categories: Sequence[str]
    # Its `workers` is 0 for a Processor in an application's own process.
    processor: ProcessorSettings
    rules: Rules
    schedules: Mapping[str, ScheduleSettings]
    # Whether its rules are stored for clients to go by.
    shares_rules: bool = True
    # The models of the services that it has loaded.
    models: frozenset[str] = frozenset()
    # In an application's test, it also runs the services that name other processors.
    stands_for_all: bool = False

    @property
    def is_daemon(self) -> bool:
        return self.processor.workers > 0

    @cached_property
    def pools(self) -> dict[WorkerKind, int]:
        """Return the kinds of worker that it uses, each with how many tasks may run at once."""
        limits = self.processor
        if self.is_daemon and self.rules.has_shared:
            return {
                ORDINARY: limits.workers,
                SHARED: limits.shared_workers * limits.tasks_per_worker,
            }
        return {ORDINARY: limits.workers}

    @property
    def slots(self) -> int:
        return self.pools.get(SHARED, 0)


def checked_categories(categories: Sequence[str] | str | None) -> list[str]:
    given = [categories] if isinstance(categories, str) else categories or ()
    return sorted({check_name(pattern, "a category") for pattern in given})


def checked_name(name: str | None, categories: Sequence[str]) -> str:
    """Return the processor's name: the one given, else the host's with the categories."""
    if name is not None:
        return check_name(name, "a processor's name")
    host = socket.gethostname()
    return f"{host}:{','.join(categories)}" if categories else host
