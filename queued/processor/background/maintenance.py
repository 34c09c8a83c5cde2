"""Does the daemon's housekeeping: it stores the metrics, and deletes old tasks."""

from collections.abc import Callable, Iterator
from time import monotonic

from queued.model.errors import QueuedError
from queued.processor.lease.heartbeat import Heartbeat
from queued.processor.reporting.metrics import MetricsBuffer
from queued.processor.settings import Settings
from queued.store.connection import DedicatedConnection
from queued.store.database import Database
from queued.store.tasks import pruning

_INTERVAL = 2.0
_LONGEST_PRUNING_INTERVAL = 60.0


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


class Pruner:
    """Deletes the finished trees that are older than `keep_finished`, a few at a time."""

    def __init__(self, database: Database, settings: Callable[[], Settings]) -> None:
        self._database = database
        self._settings = settings
        self._steps: Iterator[int] | None = None

    def step(self) -> float:
        age = self._settings().processor.keep_finished
        if age is None:
            return _INTERVAL
        began = monotonic()
        steps = self._steps or self._begin_pass(age)
        self._steps = None  # After an error, the pass begins again.
        if next(steps, None) is None:
            return min(max(age / 4, 1), _LONGEST_PRUNING_INTERVAL)
        self._steps = steps
        return monotonic() - began  # Half of the time is left to others.

    def _begin_pass(self, age: float) -> Iterator[int]:
        with self._database.session() as session:
            return pruning.delete_finished(self._database, session.now() - age)
