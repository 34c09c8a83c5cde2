"""Sends the outbox to the broker, oldest first.

Since every relay starts at the oldest, first copies arrive in order even if two send at once. The
lock that they share only spares subscribers the repeats.
"""

import json
import time
from contextlib import suppress
from itertools import takewhile
from typing import Any

from queued.config.settings import RabbitMQ
from queued.domain.selection import check_id
from queued.domain.trace_headers import valid_headers
from queued.errors import InvalidInput
from queued.rabbitmq.connection import Broker, BrokerError, Connection, ReconnectingThread
from queued.store import outbox
from queued.store.backends.base import TransactionOptions
from queued.store.database import Database, DedicatedConnection
from queued.store.processors import named_locks
from queued.store.tasks import trees

_BATCH = 1000
_CONFIRM_TIMEOUT = 60
# After a partial batch, wait this long, so that a stream of commits shares one round of sending.
_BATCHING_DELAY = 0.005
_WHILE_ANOTHER_SENDS = 0.02
_SHARE_FOR_SENDING = 0.8
_LOCK_NAME = "send"
# If a power cut undoes one of these commits, messages are only sent again.
_TRANSACTION = TransactionOptions(lock_wait=10, max_idle=10, durable=False)


class Confirms:
    """Tracks the broker's publisher confirms on one channel, which may come in any order."""

    def __init__(self) -> None:
        self.waiting: set[int] = set()
        self._refused: set[int] = set()
        self._tags = range(1, 1)

    def expect(self, count: int) -> None:
        self._tags = range(self._tags.stop, self._tags.stop + count)
        self.waiting = set(self._tags)
        self._refused = set()

    def record(self, frame: Any) -> None:
        answer = frame.method
        last = frame.method.delivery_tag
        tags = {tag for tag in self.waiting if tag <= last} if answer.multiple else {last}
        self.waiting -= tags
        if answer.NAME == "Basic.Nack":
            self._refused |= tags

    def accepted(self) -> int:
        """Count the confirmed messages before the first gap. The rest are sent again, in order."""
        gaps = self.waiting | self._refused
        return len(list(takewhile(lambda tag: tag not in gaps, self._tags)))


class OutboxRelay(ReconnectingThread):
    """Publishes the outbox in batches, and removes each message once the broker confirms it."""

    failure_event = "cannot send to the broker"
    recovery_event = "sending to the broker again"

    def __init__(
        self,
        broker: Broker,
        log: Any,
        settings: RabbitMQ,
        database: Database,
        poll: float,
        *,
        tracing: bool = False,
    ) -> None:
        super().__init__(broker, log)
        self._exchange = settings.exchange
        self._db_connection = DedicatedConnection(database)
        self._poll = poll
        self._tracing = tracing
        self._outbox_changed = False
        self._sent: list[int] = []
        self._batch_size = _BATCH

    def wake(self) -> None:
        if not self._outbox_changed:
            self._outbox_changed = True
            self.interrupt()

    def serve(self, connection: Connection) -> None:
        connection.ensure("exchange_declare", self._exchange, exchange_type="topic")
        confirms = Confirms()
        connection.call("confirm_delivery", confirms.record)
        connection.on_blocked(
            lambda why: self.log_error_once(
                f"{self.broker} blocks publishers: {why}; clear its alarm"
            )
        )
        while not self.stopping:
            self._outbox_changed = False
            if not self._send_next(connection, confirms):
                self.on_success()
                connection.wait(lambda: self._outbox_changed or self.stopping, self._poll)
        self._send_the_rest(connection, confirms)

    def needs_final_flush(self) -> bool:
        return True

    def after_failure(self) -> None:
        # Send one message at a time, so that if the broker keeps refusing one, the other queues
        # receive repeats of that one only.
        self._batch_size = 1

    def on_exit(self) -> None:
        self._db_connection.close()

    def _send_next(self, connection: Connection, confirms: Confirms) -> bool:
        """Send the next batch. Return False if the outbox is empty."""
        if not self._sent and self._first_id() is None:
            return False
        batch = self._next_batch(self._batch_size)
        if batch:
            self._send(connection, confirms, batch)
        elif batch is None:
            connection.wait(lambda: False, _WHILE_ANOTHER_SENDS)
        return batch != []

    def _send_the_rest(self, connection: Connection, confirms: Confirms) -> None:
        """Send what is in the outbox now, and nothing later: other processors may keep adding."""
        with self._db_connection.session() as session:
            last = outbox.last_id(session)
        # Leave time for the last batch's confirms. Otherwise the next processor would repeat it.
        now = time.monotonic()
        until = now + (connection.give_up_at - now) * _SHARE_FOR_SENDING
        while (first := self._first_id()) and first <= last and time.monotonic() < until:
            self._send_next(connection, confirms)
        if self._sent:
            self._next_batch(0)

    def _first_id(self) -> int | None:
        with self._db_connection.session() as session:
            return outbox.first_id(session)

    def _next_batch(self, size: int) -> list[outbox.Unsent] | None:
        """Remove what was sent, and read the next batch. Return None if a peer holds the lock."""
        with self._db_connection.transaction(_TRANSACTION) as session:
            has_lock = named_locks.take(session, _LOCK_NAME, self.token)
            if self._sent:
                outbox.remove(session, self._sent)
            batch = outbox.oldest(session, size) if has_lock else None
            if batch == []:
                named_locks.release(session, _LOCK_NAME, self.token)
        self._sent = []
        return batch

    def _headers(self, message: outbox.Unsent) -> dict[str, str]:
        """Return a message's trace context. An event's is read here, to keep it out of cycles."""
        if message.headers:
            return valid_headers(json.loads(message.headers))
        if self._tracing and message.routing_key in outbox.ROUTING_KEYS.values():
            event = json.loads(message.body)
            # An application may publish anything under an event's routing key.
            if isinstance(event, dict) and event.keys() >= set(outbox.Event._fields):
                with suppress(InvalidInput), self._db_connection.session() as session:
                    check_id(event["id"])
                    return trees.trace_headers(session, event["id"])
        return {}

    def _send(self, connection: Connection, confirms: Confirms, batch: list[outbox.Unsent]) -> None:
        all_headers = [self._headers(message) for message in batch]
        confirms.expect(len(batch))
        try:
            for (_, message_id, routing_key, body, _), headers in zip(
                batch, all_headers, strict=True
            ):
                connection.publish(self._exchange, routing_key, body, message_id, headers)
            connection.expect(lambda: not confirms.waiting, _CONFIRM_TIMEOUT)
        finally:
            self._sent = [message.id for message in batch[: confirms.accepted()]]
        if len(self._sent) < len(batch):
            raise BrokerError(
                f'{self.broker} refused a message for "{batch[len(self._sent)].routing_key}"; '
                "look for a queue that is full and set to reject-publish"
            )
        self.on_success()
        if len(batch) == self._batch_size:
            self._batch_size = min(self._batch_size * 2, _BATCH)
        else:
            connection.wait(lambda: self.stopping, _BATCHING_DELAY)
