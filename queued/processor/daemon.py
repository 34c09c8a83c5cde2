"""The daemon's main thread. It never waits for the database, so its timers always work."""

import contextlib
import gc
import signal
import sys
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic
from typing import NoReturn

from queued.config.settings import Config
from queued.logs import make_logger
from queued.model.batch import Batch, StatusChange, unstarted
from queued.model.errors import ConfigError, DatabaseError
from queued.model.rules import Rules
from queued.processor.background.maintenance import StartupConnectionError, Upkeep
from queued.processor.background.threads import BackgroundThreads, DatabaseHealth
from queued.processor.broker import RabbitMQService
from queued.processor.dispatch.loop import DispatchLoop
from queued.processor.dispatch.messages import CycleRequest, CycleResult, DispatchSettings
from queued.processor.event_loop import EventLoop
from queued.processor.lease.heartbeat import TURNS, Lease, Membership, Profile
from queued.processor.lease.monitor import LeaseMonitor
from queued.processor.lock import ProcessorLock
from queued.processor.options import Options
from queued.processor.pool.guard import GuardProcess
from queued.processor.pool.pool import Pool, WorkerLimits
from queued.processor.pool.requests import TaskRequestHandler
from queued.processor.reloader import ConfigReloader
from queued.processor.reporting import outcome_log
from queued.processor.reporting.progress_bar import ProgressBar
from queued.processor.results import ResultBuffer
from queued.processor.systemd import Systemd
from queued.store.connection import DedicatedConnection
from queued.store.database import Database
from queued.worker.protocol import TransactionTicket

# Time to store the last outcomes, once the tasks have had theirs.
_LAST_WORDS = 3.0
_HANG_SECONDS = 5.0


class Daemon:
    def __init__(
        self,
        config: Config,
        reread: Callable[[], Config],
        options: Options,
        loop: EventLoop,
        systemd: Systemd,
        lock: ProcessorLock,
    ) -> None:
        self._options, self._loop, self._systemd = options, loop, systemd
        self._config = config
        self._log = log = make_logger(quiet=options.quiet)
        self._database = database = Database(config.url, config.schema_name, notify=config.notify)
        self._threads = BackgroundThreads(
            DatabaseHealth(log), lambda error: loop.call(partial(_raise, error))
        )
        self._broker = RabbitMQService(database, log, self._wake_from_thread)
        self._oracle = TaskRequestHandler(loop, self._threads, DedicatedConnection(database))
        self._results = ResultBuffer()
        self._guard = GuardProcess(lock.guard_fd)
        self._pool = Pool(
            loop, self._results, self._guard, self._oracle.ask, self._cannot_start_worker
        )
        self._loader = ConfigReloader(self._pool, reread, self._adopt, log, quiet=options.quiet)
        self._link = DedicatedConnection(database)
        self._courier = DispatchLoop(
            loop, self._threads, self._results, self._answered, self._lose_lease
        )
        self._tenure = LeaseMonitor(self._pool, self._guard, self._courier, self._link, log)
        self._membership = Membership(database, self._profile(Rules()), log, self._took_over)
        self._upkeep = Upkeep(config, database, self._membership, lock, self._threads, log)
        self._progress = ProgressBar(options)
        self._setup: DispatchSettings | None = None
        self._has_started = self._closing = self._wake_is_posted = False
        self._claimed = 0
        self._close_at = monotonic() + options.max_time if options.max_time is not None else inf
        self._interrupt_at = self._give_up_at = inf
        for number in signal.SIGTERM, signal.SIGINT:
            loop.on_signal(number, self.stop)
        loop.on_signal(signal.SIGHUP, self._loader.reload)
        loop.on_signal(signal.SIGCHLD, lambda: self._pool.reap(monotonic()))

    def run(self) -> None:
        # Neither thread may keep the other waiting for long; and most objects are here to stay.
        sys.setswitchinterval(0.001)
        gc.freeze()
        # Start-up's threshold would let the cycles that errors leave pile up.
        # One much lower than this would collect in every large batch.
        gc.set_threshold(2_000)
        try:
            self._loader.load(self._config)
            # Cron often starts a processor for nothing; a daemon will need two before long.
            if not self._options.stop_when_empty and self._membership.profile.workers > 1:
                self._pool.start_spare()
            while (next_at := self._step(monotonic())) is not None:
                self._loop.wait(next_at, self._tenure.enforce)
            self._wind_up()
        except StartupConnectionError as error:
            raise error.args[0] from None
        finally:
            self._threads.stopped.set()
            self._progress.close()
            self._guard.close()

    def stop(self) -> None:
        now, is_second = monotonic(), self._give_up_at < inf
        self._interrupt_at = now + (0 if is_second else self._config.processor.shutdown_timeout)
        self._give_up_at = self._interrupt_at + _LAST_WORDS
        if not is_second:
            self._log.info("processor stopping", running=self._pool.busy)
        self._close()

    def _close(self) -> None:
        if not self._closing:
            self._closing = True
            self._systemd.say("STOPPING=1")
            self._courier.wake()

    def _step(self, now: float) -> float | None:
        """See to all that is due. Returns when something next is, or None to exit."""
        pool, courier = self._pool, self._courier
        self._loader.check()
        if self._interrupt_at <= now:
            self._interrupt_at = inf
            pool.interrupt("its processor was stopped")
        if not self._closing and self._has_done_enough(now):
            self._close()
        next_at = pool.check(now, may_grow=not self._closing and self._tenure.is_good(now))
        is_settled = not (pool.busy or courier.has_unstored or courier.is_claiming)
        if self._closing and (is_settled or self._give_up_at <= now):
            return None
        can_start = not self._closing and self._tenure.is_good(now) and self._budget() != 0
        return min(
            next_at,
            courier.send_if_due(now, pool.capacity() if can_start else 0, self._demand),
            self._cut_hung_links(now),
            self._systemd.ping(now),
            self._tenure.ends,
            self._interrupt_at,
            self._give_up_at if self._closing else self._close_at,
        )

    def _has_done_enough(self, now: float) -> bool:
        if self._close_at <= now:
            return True
        if self._pool.busy or self._courier.has_unstored:
            return False
        if self._budget() == 0:
            return True
        if self._options.stop_when_empty and self._courier.found_nothing:
            return self._broker.has_caught_up() and not self._wake_is_posted
        return False

    def _budget(self) -> int | None:
        most = self._options.max_tasks
        return None if most is None else most - self._claimed

    def _demand(self) -> CycleRequest:
        assert self._setup
        peers = self._membership.peers
        return CycleRequest(self._setup, budget=self._budget(), closing=self._closing, peers=peers)

    def _answered(self, answer: CycleResult) -> None:
        self._pool.set_cancelled(answer.to_stop, answer.clock_offset)
        self._claimed -= sum(len(report.unstarted) for report in answer.demand.reports)
        may_start = not (answer.late or self._closing) and self._tenure.is_good(monotonic())
        for batch in answer.batches:
            self._claimed += sum(len(part.rows) for part in batch)
            if may_start and self._pool.capacity():
                self._pool.submit(batch, self._transaction(answer.demand.setup.rules, batch))
            else:
                self._results.add_results(unstarted(batch))
        # The next turn need not wait for the logs.
        self._loop.call(partial(self._publish, answer))

    def _publish(self, answer: CycleResult) -> None:
        if answer.finished or answer.endings or answer.ticks:
            outcome_log.log_answer(self._log, answer, quiet=self._options.quiet)
            self._upkeep.tally.add(answer)
            self._progress.advance(answer)
            self._broker.poke()

    def _transaction(self, rules: Rules, batch: Batch) -> TransactionTicket | None:
        part, lease = batch[0], self._tenure.lease
        if lease and rules.policy_for(part.rows[0]).transactional:
            return TransactionTicket(rules.to_json(), lease.id, part.cycle, lease.identity.token)
        return None

    def _adopt(self, config: Config, rules: Rules) -> None:
        self._broker.configure(config)
        is_first, settings = self._setup is None, config.processor
        self._config = self._upkeep.config = config
        self._setup = DispatchSettings(rules, settings.batch_size, config.schedules)
        self._membership.profile = profile = self._profile(rules)
        self._courier.poll_interval = settings.poll_interval
        self._pool.configure(WorkerLimits(profile.workers, rules, settings.max_worker_memory))
        self._courier.wake()
        if is_first:
            self._systemd.say("READY=1")
            self._upkeep.start(
                lambda lease: self._loop.call(partial(self._leased, lease)),
                self._heard,
                impatient=self._options.stop_when_empty,
            )

    def _profile(self, rules: Rules) -> Profile:
        options, settings = self._options, self._config.processor
        workers = options.workers or settings.workers
        return Profile(options.name, options.categories, workers, rules, settings.lease)

    def _cannot_start_worker(self, problem: str) -> None:
        if self._options.stop_when_empty and self._pool.is_empty:
            raise ConfigError(problem)
        self._log.error("cannot start a worker", reason=problem)

    def _leased(self, lease: Lease | None) -> None:
        self._upkeep.heeded.set()
        self._tenure.renewed(lease)
        if not self._has_started:
            self._has_started = True
            self._log.info(
                "processor started",
                name=self._options.name,
                database=str(self._database),
                workers=self._membership.profile.workers,
            )
            self._broker.start()
            self._progress.start(self._threads, self._database)

    def _lose_lease(self) -> None:
        self._tenure.lose()

    def _took_over(self, endings: list[StatusChange]) -> None:
        outcome_log.log_endings(self._log, endings)
        self._upkeep.tally.add_endings(self._membership.profile.rules, endings)
        self._heard()

    def _heard(self) -> None:
        """Someone has written to the database: perhaps a task, perhaps a message."""
        self._broker.poke()
        self._wake_from_thread()

    def _wake_from_thread(self) -> None:
        if not self._wake_is_posted:
            self._wake_is_posted = True
            self._loop.call(self._wake)

    def _wake(self) -> None:
        self._wake_is_posted = False
        self._courier.wake()

    def _cut_hung_links(self, now: float) -> float:
        lease, membership = self._config.processor.lease, self._membership
        membership.lease_link.cut_if_silent_since(
            now - max(lease / 5, 2 if self._tenure.lease else 30)
        )
        patience = max(lease / 3, _HANG_SECONDS)
        # Longer each time, in case the statement is only slow.
        self._link.cut_if_silent_since(now - patience * min(1 + self._courier.failures, 6))
        for link in membership.peers_link, self._upkeep.chores_link, self._oracle.link:
            link.cut_if_silent_since(now - patience * 2)
        return now + 1

    def _wind_up(self) -> None:
        pool, lease, left = self._pool, self._tenure.lease, []
        self._loop.wait(0)
        self._threads.stopped.set()
        if self._courier.has_unstored:
            self._log.warning("outcomes not stored", reason="their tasks will run again")
        pool.stop_gracefully()

        def leave() -> None:
            with contextlib.suppress(DatabaseError):
                if lease and not pool.busy:
                    self._upkeep.tally.store(self._link, lease.patience(TURNS))
                    outcome_log.log_endings(self._log, self._membership.leave(self._link, lease))
            self._loop.call(lambda: left.append(True))

        self._courier.serve(None)
        self._courier.run_errand(leave)
        give_up = monotonic() + _LAST_WORDS
        while (now := monotonic()) < give_up + _LAST_WORDS:
            if pool.is_empty and (left or now > give_up):
                break
            self._loop.wait(
                min(pool.check(now, may_grow=False), self._systemd.ping(now), now + 0.1)
            )
        self._broker.stop()
        self._progress.close()
        if self._has_started:
            self._log.info("processor stopped")


def _raise(error: BaseException) -> NoReturn:
    raise error
