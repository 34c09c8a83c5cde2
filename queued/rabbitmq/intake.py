"""Turning one queue's messages into tasks, each acknowledged only after its commit."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from queued.config.rabbitmq import Consume
from queued.config.settings import Config
from queued.model.errors import DatabaseError, InvalidInput
from queued.model.message import ROUTING_KEYS, read_payload, repeat_key
from queued.model.new_task import NewTask, new_task
from queued.rabbitmq.connection import Broker, Connection
from queued.rabbitmq.job import Job
from queued.store.backends.base import TransactionOptions
from queued.store.connection import DedicatedConnection
from queued.store.coordination import named_locks
from queued.store.database import Database
from queued.store.tasks import adding

_PREFETCH = 200
_STANDBY = 0.5
_WHILE_ANOTHER_SUBSCRIBES = 0.05
_IDLE = 60
_PATIENCE = TransactionOptions(lock_wait=10, max_idle=10)


class Delivery(NamedTuple):
    tag: int
    exchange: str | bytes
    routing_key: str | bytes
    message_id: str | bytes | None
    body: bytes


class Intake(Job):
    failing, resumed = "cannot take messages from the broker", "taking messages again"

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
        self._lease = config.processor.lease
        self._database = database
        self._link = DedicatedConnection(database)
        self._added = added

    def ask_to_catch_up(self) -> None:
        self.caught_up.clear()
        self.hurry()

    def serve(self, connection: Connection) -> None:
        self._declare(connection)
        arrived: list[Delivery] = []
        self._wait_for_turn(connection, arrived)
        while not self.stopping:
            if arrived:
                batch, arrived[:] = arrived[:], []
                self._take_in(connection, batch)
            elif self.caught_up.is_set():
                connection.wait(
                    lambda: arrived or self.stopping or not self.caught_up.is_set(), _IDLE
                )
            elif self._is_empty(connection) and not arrived:
                self.caught_up.set()

    def failed(self) -> None:
        self.caught_up.set()

    def ended(self) -> None:
        self._link.close()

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

    def _look(self, connection: Connection) -> Any:
        return connection.call("queue_declare", self._settings.queue, passive=True)

    def _is_empty(self, connection: Connection) -> bool:
        # Deliveries that were under way during the first look arrive before the second.
        return not any(self._look(connection).message_count for _ in range(2))

    def _wait_for_turn(self, connection: Connection, arrived: list[Delivery]) -> None:
        """Become the queue's only consumer, which is what keeps its order."""
        announced = False
        while not self.stopping:
            if not self._look(connection).consumer_count:
                if self._subscribe(connection, arrived):
                    self.working()
                    self.log.info("reading the broker's queue")
                    return
                connection.wait(lambda: self.stopping, _WHILE_ANOTHER_SUBSCRIBES)
                continue
            if not announced:
                self.working()
                self.log.info("standing by: the broker's queue has another consumer")
                announced = True
            self.caught_up.set()
            connection.wait(lambda: self.stopping or not self.caught_up.is_set(), _STANDBY)

    def _subscribe(self, connection: Connection, arrived: list[Delivery]) -> bool:
        def receive(how: Any, properties: Any, body: bytes) -> None:
            about = how.delivery_tag, how.exchange, how.routing_key, properties.message_id
            arrived.append(Delivery(*about, body))

        # The broker's own exclusive consumers would not do: quorum queues have none.
        duty = f"subscribe:{self._settings.queue}"
        with self._link.transaction(_PATIENCE) as session:
            if not named_locks.take(session, duty, self.token):
                return False
        if is_free := not self._look(connection).consumer_count:
            connection.consume(self._settings.queue, receive)
        with self._link.transaction(_PATIENCE) as session:
            named_locks.release(session, duty, self.token)
        return is_free

    def _take_in(self, connection: Connection, batch: list[Delivery]) -> None:
        tasks, last_accepted = [], None
        for delivery in batch:
            try:
                if task := self._task_for(delivery):
                    tasks.append(task)
                last_accepted = delivery.tag
            except InvalidInput as error:
                self.log.warning("message rejected", **_origin(delivery), error=str(error))
                connection.channel.basic_reject(delivery.tag, requeue=False)
        if tasks:
            if not self._store(connection, tasks):
                return
            self._added()
        if last_accepted:
            connection.channel.basic_ack(last_accepted, multiple=True)

    def _task_for(self, delivery: Delivery) -> NewTask | None:
        settings, payload = self._settings, read_payload(delivery.body)
        if (
            delivery.exchange == self._own_exchange
            and delivery.routing_key in ROUTING_KEYS.values()
            and payload.get("model") == settings.model
        ):
            return None  # Each task would bring about the next, for ever.
        task = {
            "model": settings.model,
            "run_category": settings.run_category,
            "payload": payload,
            "meta_data": {"rabbitmq": _origin(delivery)},
        }
        if delivery.message_id and settings.deduplicate_for:
            key = repeat_key(settings.queue, delivery.message_id)
            return new_task(task | {"unique_key": key, "unique_for": settings.deduplicate_for})
        return new_task(task)

    def _store(self, connection: Connection, tasks: list[NewTask]) -> bool:
        """Insist: a quorum queue drops a message that is handed back too often."""
        patient_until = time.monotonic() + self._lease
        while True:
            try:
                with self._link.transaction(_PATIENCE) as session:
                    adding.add_from_broker(session, self._database, tasks)
                self.working()
                return True
            except DatabaseError as error:
                self.complain(str(error))
            if connection.wait(lambda: self.stopping, self.back_off()):
                return False
            if time.monotonic() > patient_until:
                # Raises if we are cut off from the database, and so leaves the queue to another.
                with self._link.session() as session:
                    session.now()


def _origin(delivery: Delivery) -> dict[str, str | None]:
    names = {name: getattr(delivery, name) for name in ("exchange", "routing_key", "message_id")}
    return {
        name: value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
        for name, value in names.items()
    }
