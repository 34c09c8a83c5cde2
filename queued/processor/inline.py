"""Running tasks in the caller's own process."""

from collections.abc import Sequence
from dataclasses import replace
from time import monotonic, sleep
from typing import Self

from queued.client.queue import Queue
from queued.logs import make_logger
from queued.model.errors import InvalidInput, LeaseLost
from queued.model.rules import Rules
from queued.model.task import TaskRecord
from queued.processor.inline_executor import InlineExecutor
from queued.processor.lease.heartbeat import Profile
from queued.processor.options import checked_categories, checked_name
from queued.services.loop import await_if_needed
from queued.services.registry import Registry, with_entry_points
from queued.services.task import Task
from queued.store.coordination import processors


class Processor:
    """Runs tasks in this process, in order and under a lease, beside any daemons.

    It cannot isolate or kill a task, so `timeout` and `cancel` do not stop one.
    """

    def __init__(
        self, queue: Queue, name: str | None = None, categories: Sequence[str] | None = None
    ) -> None:
        self._queue = queue
        self._categories = checked_categories(categories)
        self.name = checked_name(name, self._categories)
        self._log = make_logger(quiet=True)
        self._raised: BaseException | None = None
        self._stint: InlineExecutor | None = None
        self._registry: Registry | None = None

    def __enter__(self) -> Self:
        self._current()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get_task(self) -> Task | None:
        """Claim the next task. None if none can start now."""
        try:
            return self._current().claim()
        except LeaseLost:
            self._end_stint()
            return self._current().claim()

    def execute(self, task: Task) -> TaskRecord:
        """Run a task from `get_task`, and store its outcome. A service's error is not raised."""
        stint = self._stint
        if stint is None or task not in stint.claimed:
            raise InvalidInput(f"{task!r} is not waiting to run here; pass what get_task returned")
        self._raised = stint.execute(task)
        if isinstance(self._raised, KeyboardInterrupt):
            raise self._raised
        return self._queue.get(task.id)

    def close(self) -> None:
        """Give back the tasks that were not executed, and the lease."""
        registry, self._registry = self._registry, None
        try:
            self._end_stint()
        finally:
            if registry and registry.worker_stop:
                await_if_needed(registry.worker_stop())

    def _end_stint(self) -> None:
        stint, self._stint = self._stint, None
        if stint:
            stint.end()

    def _skip_delay(self) -> bool:
        return self._current().turn(skip_delay=True).promoted

    def _wait_for_limit(self) -> bool:
        last = self._current().last
        if last is None or not last.throttled:
            return False
        sleep(min(max(0, last.next_at - last.clock_offset - monotonic()), 1))
        return True

    def _current(self) -> InlineExecutor:
        if self._stint is None:
            config = self._queue.config
            self._registry = self._registry or Registry(with_entry_points(config.service_sources()))
            rules, lease = self._rules(self._registry), config.processor.lease
            profile = Profile(self.name, self._categories, 0, rules, lease, config.file is not None)
            self._stint = InlineExecutor(self._queue, profile, self._registry, self._log)
        return self._stint

    def _rules(self, registry: Registry) -> Rules:
        if self._queue.config.file is not None:
            return self._queue.config.rules(registry.options())
        # With no configuration of its own, it keeps the daemons' holds, windows and limits.
        with self._queue._database.session() as session:
            shared = processors.shared_rules(session)
        ours = registry.options()
        services = {name: ours[name] | shared.services.get(name, {}) for name in ours}
        return replace(shared, services=shared.services | services)
