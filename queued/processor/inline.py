"""Provides the public Processor, which runs tasks in the caller's own process."""

from collections.abc import Sequence
from dataclasses import replace
from time import monotonic
from typing import Self

from queued.client.base import producer_of
from queued.client.queue import Queue
from queued.domain.rules import Rules
from queued.domain.services import Supervision
from queued.domain.task import TaskRecord
from queued.errors import InvalidInput, LeaseLost
from queued.logs import make_logger
from queued.processor.background.parent_review import ParentReview
from queued.processor.inline_executor import InlineExecutor
from queued.processor.settings import Settings, checked_categories, checked_name
from queued.services.loop import await_if_needed
from queued.services.registry import Registry, with_entry_points
from queued.services.task import Task
from queued.store import shared_rules


class Processor:
    """Runs tasks in this process, in order and under a lease, beside any daemons.

    It cannot isolate or kill a task, so `timeout` and `cancel` do not stop one.
    """

    _stands_for_all = False

    def __init__(
        self, queue: Queue, name: str | None = None, categories: Sequence[str] | None = None
    ) -> None:
        self._queue = queue
        self._categories = checked_categories(categories)
        self.name = checked_name(name, self._categories)
        self._executor: InlineExecutor | None = None
        self._registry: Registry | None = None
        self._review: ParentReview | None = None
        self._review_at = 0.0

    def __enter__(self) -> Self:
        self.executor()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get_task(self) -> Task | None:
        """Claim the next task, or return None if none can start now."""
        self._prepare_programs()
        task = self._claim()
        if task is None and self._review and self._review_at <= monotonic():
            self._review_at = self._review.step() + monotonic()
            return self._claim()
        return task

    def _claim(self) -> Task | None:
        try:
            return self.executor().claim()
        except LeaseLost:
            self._close_executor()
            return self.executor().claim()

    def execute(self, task: Task) -> TaskRecord:
        """Run a task from `get_task`, and store its outcome. A service's error is not raised."""
        if self._executor is None or task not in self._executor.claimed:
            raise InvalidInput(f"{task!r} is not waiting to run here; pass what get_task returned")
        self._executor.execute(task)
        return self._queue.get(task.id)

    def close(self) -> None:
        """Give back the tasks that were not executed, and the lease."""
        registry = self._registry
        self._registry = None
        try:
            self._close_executor()
        finally:
            if registry:
                registry.stop_programs()
            if registry and registry.worker_stop:
                await_if_needed(registry.worker_stop())

    def executor(self) -> InlineExecutor:
        """Return the executor, and take a lease first if need be. This is for queued's own use."""
        if self._executor is None:
            config = self._queue.config
            self._registry = self._registry or Registry(with_entry_points(config.service_sources()))
            self._prepare_programs()
            settings = Settings(
                self.name,
                self._categories,
                config.processor.model_copy(update={"workers": 0, "batch_size": 1}),
                self._rules(self._registry),
                schedules={},
                models=frozenset(self._registry.options()),
                shares_rules=config.file is not None,
                stands_for_all=self._stands_for_all,
            )
            database = producer_of(self._queue).processor_database()
            self._executor = InlineExecutor(
                database,
                settings,
                self._registry,
                tracing=config.tracing,
                keep_logs=config.defaults.keep_logs,
            )
            self._review = ParentReview(
                database, lambda: settings.rules, lambda: None, make_logger(quiet=True)
            )
        return self._executor

    def _prepare_programs(self) -> None:
        if self._registry:
            limits = self._queue.config.processor
            supervision = Supervision(limits.import_timeout, max_memory=limits.max_worker_memory)
            self._registry.prepare_programs(supervision)

    def _close_executor(self) -> None:
        executor = self._executor
        self._executor = None
        if executor:
            executor.close()

    def _rules(self, registry: Registry) -> Rules:
        declared = registry.options()
        if self._queue.config.file is not None:
            return self._queue.config.rules(declared)
        # With no configuration of its own, it keeps the daemons' holds, windows and limits.
        with producer_of(self._queue).ready().session() as session:
            shared = shared_rules.read(session)
        services = {name: declared[name] | shared.services.get(name, {}) for name in declared}
        return replace(shared, services=shared.services | services)


class DrainingProcessor(Processor):
    """Runs every service, whichever processors it names. It is for `queued.testing`."""

    _stands_for_all = True
