"""Does the daemon's housekeeping: metrics, times from a fast clock, and finished tasks."""

from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from queued.errors import DatabaseError, QueuedError, Refused
from queued.processor.lease.heartbeat import Heartbeat
from queued.processor.reporting.metrics import MetricsBuffer
from queued.processor.reporting.outcome_log import log_corrections
from queued.processor.settings import Settings
from queued.store import fast_clock
from queued.store.database import Database, DedicatedConnection
from queued.store.queries import finished
from queued.store.tasks import pruning

_INTERVAL = 2.0
_LONGEST_PRUNING_INTERVAL = 60.0
_LONGEST_REFUSAL_MEMORY = 3600.0
RECOUNT_INTERVAL = 60.0
_CLOCK_INTERVAL = 5.0
# A count is kept for this many times as long as it took, so counting uses 0.5% of one connection.
_KEPT_PER_SECOND_SPENT = 200
# However short `keep_finished` is: a signal may be sent long before its wait begins.
_SIGNALS_KEPT = 30 * 86400.0


class Maintenance:
    """Stores the buffered metrics, and checks that a database file is still the same file."""

    def __init__(
        self,
        connection: DedicatedConnection,
        settings: Callable[[], Settings],
        heartbeat: Heartbeat,
        metrics: MetricsBuffer,
    ) -> None:
        self._connection = connection
        self._settings = settings
        self._heartbeat = heartbeat
        self._metrics = metrics
        self._file = connection.database.backend.file_identity()

    def step(self) -> float:
        database = self._connection.database
        if database.backend.file_identity() != self._file:
            # Our connections still have the old file, which no producer will write to again.
            raise QueuedError(
                f"the database {database} was deleted or replaced; start the processor again"
            )
        lease = self._heartbeat.lease
        if lease:
            self._metrics.store(self._connection, lease.transaction_options())
        return min(_INTERVAL, self._settings().processor.poll_interval)


class ClockReview:
    """Reads a page of each table now and then, since only a producer may have seen a fast clock."""

    def __init__(self, database: Database, on_write: Callable[[], None], log: Any) -> None:
        self._database = database
        self._on_write = on_write
        self._log = log
        self._cursors: dict[str, Any] = dict.fromkeys(fast_clock.CORRECTIONS)

    def step(self) -> float:
        counts = {}
        for name, correct in fast_clock.CORRECTIONS.items():
            # Each statement commits by itself, so a review that finds nothing takes no write lock.
            with self._database.session() as session:
                counts[name], self._cursors[name] = correct(
                    session, session.now(), self._cursors[name]
                )
        if not any(counts.values()):
            return _CLOCK_INTERVAL
        log_corrections(self._log, counts)
        self._on_write()
        return 0


def recount_finished(database: Database, settings: Callable[[], Settings]) -> float:
    """Renew the kept count of finished tasks, if there is one and it is old."""
    with database.session() as session:
        kept = finished.read(session)
        now = session.now()
    if kept and abs(now - kept.at) > max(RECOUNT_INTERVAL, kept.seconds * _KEPT_PER_SECOND_SPENT):
        finished.recount(database, settings().rules)
    return RECOUNT_INTERVAL / 2


class Pruner:
    """Deletes the finished trees that are older than `keep_finished`, a few at a time."""

    def __init__(self, database: Database, settings: Callable[[], Settings], log: Any) -> None:
        self._database = database
        self._log = log
        # The roots of the trees that the database has refused to delete, and when to try again.
        self._refused: dict[int, Refused] = {}
        self._retry_refused_at = 0.0
        self._warned_of = 0
        self._settings = settings
        self._known: pruning.Pages = []
        self._steps: Iterator[int] | None = None

    def step(self) -> float:
        age = self._settings().processor.keep_finished
        if age is None:
            return _INTERVAL
        try:
            return self._prune(age)
        except DatabaseError:
            raise
        except Exception:  # Housekeeping is never a reason for the daemon to stop.
            self._log.exception("cannot delete finished tasks")
            return _LONGEST_PRUNING_INTERVAL

    def _prune(self, age: float) -> float:
        began = monotonic()
        steps = self._steps or self._begin_pass(age)
        self._steps = None  # After an error, the pass begins again.
        if next(steps, None) is None:
            self._warn_of_refused()
            return min(max(age / 4, 1), _LONGEST_PRUNING_INTERVAL)
        self._steps = steps
        return monotonic() - began  # Half of the time is left to others.

    def _begin_pass(self, age: float) -> Iterator[int]:
        if self._retry_refused_at <= monotonic():
            self._retry_refused_at = monotonic() + min(max(age, 5), _LONGEST_REFUSAL_MEMORY)
            self._refused.clear()
        with self._database.session() as session:
            now = session.now()
        signals_before = now - max(age, _SIGNALS_KEPT)
        return pruning.delete_finished(
            self._database,
            now - age,
            refused=self._refused,
            signals_before=signals_before,
            known=self._known,
        )

    def _warn_of_refused(self) -> None:
        if len(self._refused) > self._warned_of:
            root, error = next(reversed(self._refused.items()))
            trees = len(self._refused)
            self._log.warning("finished tasks kept", trees=trees, id=root, reason=str(error))
        self._warned_of = len(self._refused)
