"""Running tasks in the caller's own process."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from time import monotonic, sleep
from typing import Any, Self

from queued.client.queue import Queue
from queued.logs import make_logger
from queued.model import trial
from queued.model.batch import Note, Part, Report
from queued.model.errors import Conflict, DatabaseError, InvalidInput, LeaseLost
from queued.model.rules import Rules
from queued.model.task import TaskRecord
from queued.model.trial import Outcome
from queued.processor import journal
from queued.processor.dispatch.dispatcher import Dispatcher
from queued.processor.dispatch.turn import Answer, Demand, Setup
from queued.processor.membership import TURNS, Lease, Membership, Profile, new_token
from queued.processor.options import checked_categories, checked_name
from queued.processor.pool.assignment import unstarted
from queued.processor.tally import Tally
from queued.processor.threads import Outage, Threads
from queued.services.loop import finish
from queued.services.registry import Registry, with_entry_points
from queued.services.running import Runner
from queued.services.task import Task
from queued.services.transactional import run_in_transaction
from queued.store import processors, questions
from queued.store.link import Link

_LOCK_WAIT = 60.0
_NOTE_INTERVAL = 0.2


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
        self._stint: _Stint | None = None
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
                finish(registry.worker_stop())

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

    def _current(self) -> "_Stint":
        if self._stint is None:
            config = self._queue.config
            self._registry = self._registry or Registry(with_entry_points(config.service_sources()))
            rules, lease = self._rules(self._registry), config.processor.lease
            profile = Profile(self.name, self._categories, 0, rules, lease, config.file is not None)
            self._stint = _Stint(self._queue, profile, self._registry, self._log)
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


class _Stint:
    """The time of one lease. It is also the channel of the tasks that it runs."""

    def __init__(self, queue: Queue, profile: Profile, registry: Registry, log: Any) -> None:
        self.claimed: dict[Task, Part] = {}
        self.last: Answer | None = None
        self._database = database = queue._database
        self._log = log
        self._setup = Setup(profile.rules, batch_size=1)
        self._runner = Runner(registry.services, registry.around_task)
        self._reports: list[Report] = []
        self._notes: list[Note] = []
        self._next_notes = 0.0
        self._tally = Tally()
        self._link = Link(database)
        self._membership = membership = Membership(
            database, profile, log, lambda endings: journal.log_endings(log, endings)
        )
        self._lease: Lease = membership.join([], new_token(), _LOCK_WAIT)
        lease = self._lease
        self._dispatcher = Dispatcher(self._link, lease.id, lease.identity, lease.patience(TURNS))
        self._threads = threads = Threads(Outage(log), self._crashed)
        threads.repeat("lease", self._renew, membership.renewal_interval)
        threads.repeat("peers", lambda: membership.look_around(threads.outage), 1)

    def claim(self) -> Task | None:
        answer = self.turn(slots=1, woken=True)
        while not answer.batches and answer.searching:
            answer = self.turn(slots=1)
        if not answer.batches:
            return None
        ((part,),) = answer.batches
        task = Task(part.heads[0], part.inherited, self)
        self.claimed[task] = part
        return task

    def execute(self, task: Task) -> BaseException | None:
        """Returns what the service raised."""
        part = self.claimed.pop(task)
        if self._membership.lease is None:
            raise LeaseLost(f"another processor took task {task.id} over; call get_task again")
        outcome = self._run(task, part)
        if isinstance(self._runner.raised, KeyboardInterrupt):
            outcome = trial.interrupted("interrupted from the keyboard", outcome.duration)
        self._reports.append(Report(part, part.heads, [outcome], []))
        self.turn()
        return self._runner.raised

    def turn(self, **wishes: Any) -> Answer:
        give_up = monotonic() + _LOCK_WAIT
        while True:
            reports, notes, peers = list(self._reports), list(self._notes), self._membership.peers
            try:
                answer = self._dispatcher.turn(
                    Demand(self._setup, reports, notes, peers=peers, **wishes)
                )
            except Conflict:
                if monotonic() > give_up:
                    raise
                continue
            del self._reports[: len(answer.demand.reports)]
            del self._notes[: len(answer.demand.notes)]
            journal.log_answer(self._log, answer, quiet=True)
            self._tally.add(answer)
            if answer.late:
                self._reports += [report for batch in answer.batches for report in unstarted(batch)]
            elif answer.deferring and not answer.batches and monotonic() < give_up:
                sleep(_NOTE_INTERVAL)
            else:
                self.last = answer
                return answer

    def end(self) -> None:
        try:
            with contextlib.suppress(LeaseLost):
                self._reports += unstarted(list(self.claimed.values()))
                if self._reports or self._dispatcher.is_in_doubt:
                    self.turn(closing=True)
                self._tally.store(self._link, self._lease.patience(TURNS, _LOCK_WAIT))
                self._threads.stopped.set()
                self._membership.leave(self._link, self._lease, _LOCK_WAIT)
        finally:
            self._threads.join(2)
            self._membership.close()
            self._link.close()

    def ask(self, question: str, *arguments: Any) -> Any:
        with self._database.session() as session:
            return questions.answer(session, question, *arguments)

    def note(self, note: Note) -> None:
        self._notes.append(note)
        if self._next_notes <= monotonic():
            self._next_notes = float("inf")
            with contextlib.suppress(DatabaseError, LeaseLost):
                self.turn()
            self._next_notes = monotonic() + _NOTE_INTERVAL

    def logger(self) -> Any:
        import structlog

        return structlog.get_logger()

    def _run(self, task: Task, part: Part) -> Outcome:
        rules, lease = self._setup.rules, self._lease
        if not rules.services.get(task.model, {}).get("transactional"):
            self._next_notes = 0.0
            return self._runner.run(task)
        # Its notes wait: on SQLite, the task itself has the lock that storing them needs.
        self._next_notes = float("inf")
        return run_in_transaction(
            self._runner, task, self._database, rules, lease.id, part.claim, lease.identity.token
        )

    def _renew(self) -> float:
        if lease := self._membership.lease:
            self._membership.renew(lease)
        return self._membership.renewal_interval

    def _crashed(self, error: BaseException) -> None:
        self._log.error("upkeep failed", exc_info=error)
