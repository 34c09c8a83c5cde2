"""Runs the daemon's main thread, which never waits for the database, so its timers always work."""

import contextlib
import signal
from functools import partial
from math import inf
from threading import Event
from time import monotonic
from typing import NoReturn

from queued.config.settings import Config
from queued.domain.batch import ORDINARY, Batch, StatusChange, unstarted
from queued.domain.rules import Rules
from queued.errors import ConfigError, DatabaseError, LeaseLost
from queued.logs import make_logger
from queued.processor import interpreter
from queued.processor.background.broker import RabbitMQService
from queued.processor.background.listener import Listener
from queued.processor.background.maintenance import (
    RECOUNT_INTERVAL,
    ClockReview,
    Maintenance,
    Pruner,
    recount_finished,
)
from queued.processor.background.parent_review import ParentReview
from queued.processor.background.threads import BackgroundThreads
from queued.processor.deploy.lock import ProcessorLock
from queued.processor.deploy.release import Release
from queued.processor.deploy.reloader import ConfigReloader, ReloadRequests
from queued.processor.deploy.systemd import Systemd
from queued.processor.dispatch.cycle import CycleRequest, CycleResult
from queued.processor.dispatch.loop import DispatchLoop
from queued.processor.event_loop import EventLoop
from queued.processor.lease.heartbeat import DISPATCH, Heartbeat, Lease, leave
from queued.processor.lease.monitor import LeaseMonitor
from queued.processor.lease.renewer import LeaseRenewer, StartupConnectionError
from queued.processor.lease.rescuer import Rescuer
from queued.processor.pools.guard import GuardProcess
from queued.processor.pools.requests import TaskRequestHandler
from queued.processor.pools.supervisor import Supervisor
from queued.processor.reporting import outcome_log
from queued.processor.reporting.final_errors import FinalErrorLog
from queued.processor.reporting.progress_bar import ProgressBar
from queued.processor.reporting.reporter import Reporter
from queued.processor.settings import Options, Settings
from queued.processor.shutdown import FLUSH_TIMEOUT, Shutdown
from queued.processor.task_logs import LogWriter
from queued.store.database import Database, DedicatedConnection
from queued.worker.protocol import TransactionTicket

# No statement is taken to hang before it has run for this long.
_HANG_SECONDS = 5.0


class Daemon:
    """Joins the dispatch loop, the workers and the lease, and handles signals and shutdown."""

    def __init__(
        self,
        config: Config,
        release: Release,
        options: Options,
        loop: EventLoop,
        systemd: Systemd,
        lock: ProcessorLock,
    ) -> None:
        log = make_logger(quiet=options.quiet)
        database = Database(config.url, config.schema_name, notify=config.notify)
        self._log = log
        self._database = database
        self._options = options
        self._loop = loop
        self._systemd = systemd
        self._threads = BackgroundThreads(log, lambda error: loop.call(partial(_raise, error)))
        self._dispatch_connection = DedicatedConnection(database)
        self._maintenance_connection = DedicatedConnection(database)

        self._reporter = Reporter(
            database, log, quiet=options.quiet, tracing=config.tracing, is_daemon=True
        )
        self._results = self._reporter.results
        self._log_writer = LogWriter(self._results.logs, DedicatedConnection(database), log)
        if options.error_logger:
            self._reporter.final_errors = FinalErrorLog(options.error_logger, self._threads)
        self._dispatch = DispatchLoop(loop, self._threads, self._dispatch_connection, self._results)
        self._requests = TaskRequestHandler(
            loop, self._threads, DedicatedConnection(database), lambda: self._monitor.lease
        )
        self._guard = GuardProcess(lock.guard_fd)
        self._workers = Supervisor(
            loop, self._results, self._guard, self._requests.handle, self._on_pool_error, log
        )
        self._reloader = ConfigReloader(
            config, release, options, self._workers, self._apply_config, lock, systemd, log
        )

        self._heartbeat = Heartbeat(database, self._settings, self._threads.problems)
        self._rescuer = Rescuer(self._heartbeat, self._settings, log, self._on_rescue)
        self._monitor = LeaseMonitor(self._workers, self._guard, self._dispatch, log)
        self._reload_requests = ReloadRequests(
            self._heartbeat,
            lambda on_end: loop.call(partial(self._reloader.reload_on_request, on_end)),
        )
        self._renewer = LeaseRenewer(
            self._heartbeat,
            self._rescuer,
            lock,
            lambda lease: loop.call(partial(self._on_lease, lease)),
            log,
            auto_migrate=config.auto_migrate,
            fail_fast=options.stop_when_empty,
        )

        self._broker = RabbitMQService(database, log, self._dispatch.wake)
        self._listener = Listener(database, self._heartbeat, self._on_write, log)
        self._parent_review = ParentReview(
            database, lambda: self._settings().rules, self._on_write, log
        )
        self._progress = ProgressBar(options)

        self._has_started = False
        self._shutdown = Shutdown(options, monotonic())
        loop.on_signal(signal.SIGTERM, self.stop)
        loop.on_signal(signal.SIGINT, self.stop)
        loop.on_signal(signal.SIGHUP, self._reloader.reload)
        loop.on_signal(signal.SIGCHLD, lambda: self._workers.reap(monotonic()))

    def run(self) -> None:
        interpreter.tune(self._threads)
        try:
            self._reloader.load(self._reloader.config)
            # Cron often starts a processor for nothing, but a daemon will soon need two workers.
            if not self._options.stop_when_empty and self._settings().processor.workers > 1:
                self._workers.start_spare()
            while (next_at := self._step(monotonic())) is not None:
                self._loop.wait(next_at, first=self._monitor.enforce)
            self._finish()
        except StartupConnectionError as error:
            raise error.args[0] from None
        finally:
            self._threads.stopped.set()
            self._progress.close()
            self._guard.close()

    def ask_to_reload(self) -> None:
        """Have the main thread do as it does on SIGHUP. Any thread may ask."""
        self._loop.call(self._reloader.reload)

    def stop(self) -> None:
        """Begin a graceful shutdown. A second call interrupts the running tasks at once."""
        is_first = not self._shutdown.was_requested
        grace = self._settings().processor.shutdown_timeout if is_first else 0
        self._shutdown.request(monotonic(), grace)
        if is_first:
            self._log.info("processor stopping", running=self._workers.busy)
            self._systemd.say_stopping(grace)
        self._close()

    # One pass of the event loop

    def _step(self, now: float) -> float | None:
        """Do all that is due. Returns when something next is, or None to exit."""
        self._reloader.check()
        result = self._collect_cycle()
        if result:
            self._start_batches(result, now)
            self._workers.read_shared()
        self._threads.problems.report("pool", self._workers.problems())
        self._heartbeat.slots_in_use = self._workers.slots_in_use
        self._check_stop_conditions(now)
        may_start = self._may_start(now)
        pool_at = self._workers.check(now, may_grow=may_start)
        is_over = self._is_over(now)
        cycle_at = inf if is_over else self._start_cycle_if_due(may_start, now)
        # Outcomes cannot be stored during a cycle, so they are left to gather until it ends.
        self._workers.watch_shared(not self._dispatch.is_in_flight)
        if result:  # Only now, so that the next cycle need not wait for the log.
            self._report(result)
        if is_over:
            return None
        return min(
            pool_at,
            cycle_at,
            self._abort_hung_connections(now),
            self._systemd.ping(now),
            self._monitor.kill_at,
            self._shutdown.next_at,
        )

    def _may_start(self, now: float) -> bool:
        return not self._shutdown.is_closing and self._monitor.allows_tasks(now)

    def _collect_cycle(self) -> CycleResult | None:
        try:
            return self._dispatch.collect()
        except LeaseLost:
            self._monitor.on_takeover()
            return None

    def _start_batches(self, result: CycleResult, now: float) -> None:
        """Give a cycle's batches to the workers, or hand them back if they must not start."""
        self._workers.set_cancelled(set(result.cancelled), result.clock_offset)
        stored = result.stored.results.values()
        self._shutdown.tasks_started -= sum(len(each.unstarted) for each in stored)
        may_start = not result.recovered and self._may_start(now)
        ticket_for = partial(self._ticket, result.request.settings.rules)
        for kind, batches in result.batches.items():
            self._shutdown.tasks_started += sum(claim.size for batch in batches for claim in batch)
            for batch in self._workers.submit(kind, batches, ticket_for) if may_start else batches:
                self._results.add_results(unstarted(batch))
        for kind, pool in self._workers.pools.items():
            # With a near database, ordinary workers that are often idle show that more won't help.
            may_help = kind is not ORDINARY or self._dispatch.is_database_far
            pool.is_short = kind in result.outlook.short and may_help

    def _ticket(self, rules: Rules, batch: Batch) -> TransactionTicket | None:
        """Return what the worker of a transactional task needs to store its own success."""
        lease = self._monitor.lease
        if lease and any(rules.policy_for(claim.rows[0]).transactional for claim in batch):
            return TransactionTicket(rules.to_json(), lease.id, batch[0].cycle, lease.token)
        return None

    def _start_cycle_if_due(self, may_start: bool, now: float) -> float:
        tasks_left = self._shutdown.tasks_left
        may_claim = may_start and tasks_left != 0
        request = CycleRequest(
            self._settings(),
            self._rescuer.peers,
            room=self._workers.room() if may_claim else {},
            max_tasks=tasks_left,
            offers_heard=self._listener.offers_heard,
            until_empty=self._options.stop_when_empty,
            closing=self._shutdown.is_closing,
        )
        return self._dispatch.start_if_due(request, now, running=self._workers.busy)

    def _report(self, result: CycleResult) -> None:
        if result.applied.completed or result.applied.changes or result.applied.ticks:
            self._reporter.report_cycle(result)
            self._progress.advance(result)
            self._broker.note_commit()

    def _abort_hung_connections(self, now: float) -> float:
        """Make statements fail that have had no answer for too long, so that they are retried."""
        lease = self._settings().processor.lease
        heartbeat_limit = max(lease / 5, 2 if self._monitor.lease else 30)
        self._heartbeat.connection.abort_if_silent_since(now - heartbeat_limit)
        limit = max(lease / 3, _HANG_SECONDS)
        # A cycle gets longer each time, in case it is only slow.
        cycle_limit = limit * min(1 + self._dispatch.failures, 6)
        self._dispatch_connection.abort_if_silent_since(now - cycle_limit)
        others = self._rescuer.connection, self._maintenance_connection, self._requests.connection
        for connection in *others, self._log_writer.connection:
            connection.abort_if_silent_since(now - limit * 2)
        return now + 1

    # Events

    def _settings(self) -> Settings:
        return self._reloader.settings

    def _apply_config(self, config: Config, settings: Settings) -> None:
        """Apply a configuration whose services have loaded. A ConfigError refuses it."""
        self._broker.configure(config)
        self._results.logs.keep = config.defaults.keep_logs
        self._workers.configure(settings.processor, settings.rules)
        self._dispatch.wake()
        if not self._reloader.has_loaded:
            self._loop.call(lambda: self._threads.repeat("heartbeat", self._heartbeat_step))

    def _heartbeat_step(self) -> float:
        """Keep the lease, and then look for a request to reload. The heartbeat thread calls it."""
        due_at = self._renewer.step() + monotonic()
        self._reload_requests.check()
        return max(0, due_at - monotonic())

    def _on_lease(self, lease: Lease | None) -> None:
        self._renewer.acknowledged.set()
        self._monitor.on_lease(lease)
        if not self._has_started:
            self._has_started = True
            self._start_background_work()
            workers = self._settings().processor.workers
            name, database = self._options.name, str(self._database)
            self._log.info("processor started", name=name, database=database, workers=workers)
            self._broker.start()
            self._progress.start(self._threads, self._database)

    def _start_background_work(self) -> None:
        threads, database = self._threads, self._database
        maintenance = Maintenance(
            self._maintenance_connection, self._settings, self._heartbeat, self._reporter.metrics
        )
        threads.repeat("rescuer", partial(self._rescuer.check_peers, threads.health))
        threads.repeat("maintenance", maintenance.step, first_after=0.5)
        threads.repeat("logs", partial(self._log_writer.step, self._heartbeat.transaction_options))
        recount = partial(recount_finished, database, self._settings)
        threads.repeat("counter", recount, first_after=RECOUNT_INTERVAL / 2)
        threads.repeat("pruner", Pruner(database, self._settings, self._log).step)
        threads.repeat("clock", ClockReview(database, self._on_write, self._log).step)
        threads.repeat("parents", self._review_parents)
        if database.notifier.can_listen:
            threads.start(
                "listener", partial(self._listener.run, threads, self._reloader.config.listen_url)
            )

    def _review_parents(self) -> float:
        try:
            return self._parent_review.step()
        finally:
            self._loop.wake()  # --stop-when-empty waits for the first step.

    def _on_pool_error(self, problem: str) -> None:
        has_work = self._workers.busy or self._results or self._workers.pools[ORDINARY].is_short
        is_blocked = self._workers.is_empty or (self._workers.lacks_shared_worker and not has_work)
        if self._options.stop_when_empty and is_blocked:
            raise ConfigError(problem)
        self._log.error("cannot start a worker", reason=problem)

    def _on_rescue(self, changes: list[StatusChange]) -> None:
        self._reporter.log_takeover(changes)
        self._reporter.metrics.add_changes(self._settings().rules, changes)
        self._on_write()

    def _on_write(self) -> None:
        """Note, from any thread, that someone has stored a task or a message."""
        self._broker.note_commit()
        self._dispatch.wake()

    # Stopping

    def _check_stop_conditions(self, now: float) -> None:
        if self._shutdown.take_due_interrupt(now):
            self._workers.interrupt("its processor was stopped")
        if not self._shutdown.is_closing and self._has_done_enough(now):
            self._close()

    def _has_done_enough(self, now: float) -> bool:
        """Tell whether --max-time, --max-tasks or --stop-when-empty calls for a stop."""
        if self._shutdown.is_past_max_time(now):
            return True
        if self._workers.busy or self._results:
            return False
        if self._shutdown.tasks_left == 0:
            return True
        if self._options.stop_when_empty and self._dispatch.found_nothing:
            are_done = self._parent_review.has_looked and self._broker.has_caught_up()
            return are_done and self._dispatch.found_nothing  # They may have just added a task.
        return False

    def _close(self) -> None:
        """Start no more tasks."""
        if not self._shutdown.is_closing:
            self._shutdown.is_closing = True
            self._dispatch.wake()

    def _is_over(self, now: float) -> bool:
        """Tell whether a closing daemon has stored all outcomes, or has run out of time."""
        has_work = self._workers.busy or self._results or self._dispatch.is_claiming
        return self._shutdown.is_closing and (not has_work or self._shutdown.must_give_up(now))

    def _finish(self) -> None:
        """Stop the workers, give up the lease, and send the last messages."""
        self._systemd.say_stopping()
        workers, lease = self._workers, self._monitor.lease
        self._threads.stopped.set()
        if self._results:
            self._log.warning("outcomes not stored", reason="their tasks will run again")
        workers.stop_gracefully()
        has_left = Event()

        def give_up_lease() -> None:
            with contextlib.suppress(DatabaseError):
                if lease and not workers.busy:
                    connection = self._dispatch_connection
                    self._reporter.metrics.store(connection, lease.transaction_options(DISPATCH))
                    outcome_log.log_changes(self._log, leave(connection, lease))
                    self._log_writer.store(lease.transaction_options())
            has_left.set()
            self._loop.wake()

        self._dispatch.run_last(give_up_lease)
        database_deadline = monotonic() + FLUSH_TIMEOUT
        while (now := monotonic()) < database_deadline + FLUSH_TIMEOUT:
            if workers.is_empty and (has_left.is_set() or now > database_deadline):
                break
            self._loop.wait(
                min(workers.check(now, may_grow=False), self._systemd.ping(now), now + 0.1)
            )
        self._broker.stop()
        self._reporter.close()
        self._progress.close()
        if self._has_started:
            self._log.info("processor stopped")


def _raise(error: BaseException) -> NoReturn:
    raise error
