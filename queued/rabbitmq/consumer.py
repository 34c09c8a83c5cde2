"""Turns the messages of a broker's queue into tasks."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from queued.config.settings import Config, Consume
from queued.domain.execution import Outcome, OutcomeKind
from queued.domain.message import ROUTING_KEYS, deduplication_key, payloads_keeping, read_payload
from queued.domain.new_task import NewTask, new_task
from queued.domain.trace_headers import valid_headers
from queued.errors import DatabaseError, InvalidInput, Refused
from queued.rabbitmq.connection import Broker, Connection, ReconnectingThread
from queued.store.backends.base import TransactionOptions
from queued.store.database import Database, DedicatedConnection
from queued.store.processors import named_locks
from queued.store.session import Session
from queued.store.tasks import adding, rejected

_PREFETCH = 200
_STANDBY = 0.5
_WHILE_ANOTHER_SUBSCRIBES = 0.05
_IDLE = 60
_TRANSACTION = TransactionOptions(lock_wait=10, max_idle=10)
# Short enough for a run from cron to log the cause before it gives up on the broker.
_CHECK = TransactionOptions(lock_wait=2, max_idle=10)

_Add = Callable[[Session, Database], None]


class Delivery(NamedTuple):
    """Holds a message as the broker delivered it."""

    tag: int
    exchange: str | bytes
    routing_key: str | bytes
    message_id: str | bytes | None
    body: bytes
    headers: dict[str, Any] | None = None


class Consumer(ReconnectingThread):
    """Reads one queue, and acknowledges each message only after its task is committed."""

    failure_event = "cannot take messages from the broker"
    recovery_event = "taking messages again"

    def __init__(
        self,
        broker: Broker,
        log: Any,
        settings: Consume,
        config: Config,
        database: Database,
        added: Callable[[], None],
    ) -> None:
        assert config.rabbitmq
        super().__init__(broker, log.bind(queue=settings.queue))
        self.caught_up = threading.Event()
        self.caught_up.set()
        self._settings = settings
        self._own_exchange = config.rabbitmq.exchange
        self._tracing = config.tracing
        self._lease = config.processor.lease
        self._database = database
        self._db_connection = DedicatedConnection(database)
        self._added = added

    def ask_to_catch_up(self) -> None:
        self.caught_up.clear()
        self.retry_now()

    def serve(self, connection: Connection) -> None:
        self._declare(connection)
        arrived: list[Delivery] = []
        self._become_sole_consumer(connection, arrived)
        while not self.stopping:
            if arrived:
                batch = arrived.copy()
                arrived.clear()
                if not self._accept(connection, batch):
                    return
            elif self.caught_up.is_set():
                connection.wait(
                    lambda: arrived or self.stopping or not self.caught_up.is_set(), _IDLE
                )
            elif self._is_empty(connection) and not arrived:
                self.caught_up.set()
        # Each return to a quorum queue counts towards its delivery limit, so store what has come.
        self._accept(connection, arrived.copy())

    def after_failure(self) -> None:
        self.caught_up.set()

    def on_exit(self) -> None:
        self._db_connection.close()

    def _declare(self, connection: Connection) -> None:
        settings = self._settings
        exchange = settings.exchange or self._own_exchange
        if settings.bind and exchange == self._own_exchange:
            connection.ensure("exchange_declare", exchange, exchange_type="topic")
        if settings.declare:
            connection.ensure("queue_declare", settings.queue, arguments=settings.arguments)
        for pattern in settings.bind:
            connection.call("queue_bind", settings.queue, exchange, pattern)
        connection.call("basic_qos", prefetch_count=_PREFETCH)

    def _inspect_queue(self, connection: Connection) -> Any:
        return connection.call("queue_declare", self._settings.queue, passive=True)

    def _is_empty(self, connection: Connection) -> bool:
        # Ask twice: deliveries in flight during the first request arrive before the second reply.
        return not any(self._inspect_queue(connection).message_count for _ in range(2))

    def _become_sole_consumer(self, connection: Connection, arrived: list[Delivery]) -> None:
        """Wait until the queue has no consumer, and subscribe.

        A single consumer keeps its order.
        """
        announced = False
        while not self.stopping:
            if not self._inspect_queue(connection).consumer_count:
                if self._subscribe(connection, arrived):
                    self.on_success()
                    self.log.info("reading the broker's queue")
                    return
                connection.wait(lambda: self.stopping, _WHILE_ANOTHER_SUBSCRIBES)
                continue
            if not announced:
                self.on_success()
                self.log.info("standing by: the broker's queue has another consumer")
                announced = True
            self.caught_up.set()
            connection.wait(lambda: self.stopping or not self.caught_up.is_set(), _STANDBY)

    def _subscribe(self, connection: Connection, arrived: list[Delivery]) -> bool:
        def receive(how: Any, properties: Any, body: bytes) -> None:
            about = how.delivery_tag, how.exchange, how.routing_key, properties.message_id
            arrived.append(Delivery(*about, body, properties.headers))

        self._check_can_store()
        # Subscribe under a database lock, because quorum queues have no exclusive consumers.
        lock_name = f"subscribe:{self._settings.queue}"
        with self._db_connection.transaction(_TRANSACTION) as session:
            if not named_locks.take(session, lock_name, self.token):
                return False
        if is_free := not self._inspect_queue(connection).consumer_count:
            connection.consume(self._settings.queue, receive)
        with self._db_connection.transaction(_TRANSACTION) as session:
            named_locks.release(session, lock_name, self.token)
        return is_free

    def _check_can_store(self) -> None:
        """Raise if the database would not take the task of an empty message.

        A quorum queue drops a message that was fetched and returned too often.
        """
        task = self._task_for(Delivery(0, "", "", self.token, b"{}"))
        assert task
        with self._db_connection.session() as session:
            self._database.backend.begin(session, _CHECK)
            adding.check_can_add(session, self._database, task)
            session.script("ROLLBACK")

    def _accept(self, connection: Connection, batch: list[Delivery]) -> bool:
        """Store each message, in order. Return False if asked to stop before that was done."""
        good: list[tuple[Delivery, NewTask | None]] = []
        for delivery in batch:
            try:
                good.append((delivery, self._task_for(delivery)))
            except InvalidInput as error:
                if not (self._add(connection, good) and self._reject(connection, delivery, error)):
                    return False
                good = []
        return self._add(connection, good)

    def _add(self, connection: Connection, good: list[tuple[Delivery, NewTask | None]]) -> bool:
        """Add the tasks of messages and acknowledge them. Return False if asked to stop first."""
        tasks = [task for _, task in good if task]
        try:
            if tasks and not self._store(connection, partial(adding.add_from_broker, tasks=tasks)):
                return False
        except Refused as error:
            if len(good) > 1:
                return all(self._add(connection, [each]) for each in good)
            return self._reject(connection, good[0][0], error)
        if good:
            connection.channel.basic_ack(good[-1][0].tag, multiple=True)
        return True

    def _reject(self, connection: Connection, delivery: Delivery, cause: Exception) -> bool:
        """Store a message as a final error, and reject it. Return False if asked to stop first.

        AMQP does not tell whether a queue has a dead-letter exchange, so it always gets both.
        """
        for payloads in payloads_keeping(delivery.body):
            failed = [
                (self._failed_task(delivery, payload, part), _failure(cause, remark))
                for part, (payload, remark) in enumerate(payloads)
            ]
            try:
                if not self._store(connection, partial(rejected.add_failed, tasks=failed)):
                    return False
                break
            except Refused as error:
                refusal = str(error)
        else:
            self.log.error("cannot keep a rejected message", **_origin(delivery), error=refusal)
        self.log.warning("message rejected", **_origin(delivery), error=str(cause))
        connection.channel.basic_reject(delivery.tag, requeue=False)
        return True

    def _task_for(self, delivery: Delivery) -> NewTask | None:
        payload = read_payload(delivery.body)
        if (
            delivery.exchange == self._own_exchange
            and delivery.routing_key in ROUTING_KEYS.values()
            and payload.get("model") == self._settings.model
        ):
            return None  # The event of a task that this consumer added: an endless loop.
        return self._new_task(delivery, payload)

    def _failed_task(self, delivery: Delivery, payload: str, part: int) -> NewTask:
        # The key has the content, so that a corrected message with the same id is no repeat.
        content = f"\0{part}\0{payload}".encode()
        return self._new_task(delivery, None, content) | {"payload": payload}

    def _new_task(self, delivery: Delivery, payload: object, content: bytes = b"") -> NewTask:
        settings = self._settings
        trace = valid_headers(delivery.headers or {}) if self._tracing else {}
        task = {
            "model": settings.model,
            "run_category": settings.run_category,
            "payload": payload,
            "meta_data": {"rabbitmq": _origin(delivery), **trace},
        }
        if delivery.message_id and settings.deduplicate_for:
            key = deduplication_key(settings.queue, delivery.message_id, content)
            return new_task(task | {"unique_key": key, "unique_for": settings.deduplicate_for})
        return new_task(task)

    def _store(self, connection: Connection, add: _Add) -> bool:
        """Add tasks, retrying until that works. Return False if asked to stop first.

        The messages are kept meanwhile, because a quorum queue drops one that is requeued too
        often. Raises Refused if the database refuses these tasks, but would take another.
        """
        lease_ends = time.monotonic() + self._lease
        while True:
            try:
                with self._db_connection.transaction(_TRANSACTION) as session:
                    add(session, self._database)
                self.on_success()
                self._added()
                return True
            except DatabaseError as error:
                if isinstance(error, Refused) and self._is_refused_again(add):
                    raise
                self.log_error_once(str(error))
            if connection.wait(lambda: self.stopping, self.retry_delay()):
                return False
            if time.monotonic() > lease_ends:
                # This raises if the database is unreachable, which frees the queue for a peer.
                with self._db_connection.session() as session:
                    session.now()

    def _is_refused_again(self, add: _Add) -> bool:
        """Tell whether the database takes an empty task, and yet refuses these right after it.

        The order matters: a refusal of every task may have ended a moment ago.
        """
        try:
            self._check_can_store()
        except DatabaseError:
            return False
        try:
            with self._db_connection.session() as session:
                self._database.backend.begin(session, _CHECK)
                add(session, self._database)
                session.script("ROLLBACK")
        except DatabaseError as error:
            return isinstance(error, Refused)
        return False


def _failure(cause: Exception, remark: str) -> Outcome:
    error_type = "DatabaseError" if isinstance(cause, Refused) else "InvalidPayload"
    error = f"the message cannot be a task: {cause}\n{remark}"
    return Outcome(OutcomeKind.FAILED_PERMANENTLY, error_type=error_type, error=error)


def _origin(delivery: Delivery) -> dict[str, str | None]:
    names = {name: getattr(delivery, name) for name in ("exchange", "routing_key", "message_id")}
    return {
        name: value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
        for name, value in names.items()
    }
