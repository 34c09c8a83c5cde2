"""Sending the outbox: oldest first, each message removed once the broker has confirmed it.

Since every sender starts at the oldest, first copies arrive in order even if two send at once.
They take turns only to spare subscribers the repeats.
"""

import time
from itertools import takewhile
from typing import Any

from queued.config.rabbitmq import RabbitMQ
from queued.rabbitmq.connection import Broker, BrokerError, Connection
from queued.rabbitmq.job import Job
from queued.store import outbox
from queued.store.backends.base import TransactionOptions
from queued.store.connection import DedicatedConnection
from queued.store.coordination import named_locks
from queued.store.database import Database

_BATCH = 1000
_CONFIRM_TIMEOUT = 60
# Under a stream of commits, lets several share one round of sending.
_GATHER = 0.005
_WHILE_ANOTHER_SENDS = 0.02
_SHARE_FOR_SENDING = 0.8
_DUTY = "send"
_PATIENCE = TransactionOptions(lock_wait=10, max_idle=10)


class Confirms:
    """The broker's answers on one channel, which may come in any order."""

    def __init__(self) -> None:
        self.waiting: set[int] = set()
        self._refused: set[int] = set()
        self._tags = range(1, 1)

    def expect(self, count: int) -> None:
        self._tags = range(self._tags.stop, self._tags.stop + count)
        self.waiting, self._refused = set(self._tags), set()

    def note(self, frame: Any) -> None:
        answer, last = frame.method, frame.method.delivery_tag
        tags = {tag for tag in self.waiting if tag <= last} if answer.multiple else {last}
        self.waiting -= tags
        if answer.NAME == "Basic.Nack":
            self._refused |= tags

    def accepted(self) -> int:
        """How many from the start of the batch. What follows a gap is sent again, in order."""
        gaps = self.waiting | self._refused
        return len(list(takewhile(lambda tag: tag not in gaps, self._tags)))


class Sender(Job):
    failing, resumed = "cannot send to the broker", "sending to the broker again"

    def __init__(
        self, broker: Broker, log: Any, settings: RabbitMQ, database: Database, poll: float
    ) -> None:
        super().__init__(broker, log)
        self._exchange = settings.exchange
        self._link = DedicatedConnection(database)
        self._poll = poll
        self._poked = False
        self._sent: list[int] = []
        self._batch_size = _BATCH

    def poke(self) -> None:
        if not self._poked:
            self._poked = True
            self.interrupt()

    def serve(self, connection: Connection) -> None:
        connection.ensure("exchange_declare", self._exchange, exchange_type="topic")
        confirms = Confirms()
        connection.call("confirm_delivery", confirms.note)
        connection.on_blocked(
            lambda why: self.complain(f"{self.broker} blocks publishers: {why}; clear its alarm")
        )
        while not self.stopping:
            self._poked = False
            if not self._send_next(connection, confirms):
                self.working()
                connection.wait(lambda: self._poked or self.stopping, self._poll)
        self._send_the_rest(connection, confirms)

    def has_last_words(self) -> bool:
        return True

    def failed(self) -> None:
        # If the broker keeps refusing one message, only that one is repeated to the other queues.
        self._batch_size = 1

    def ended(self) -> None:
        self._link.close()

    def _send_next(self, connection: Connection, confirms: Confirms) -> bool:
        """False if nothing waits."""
        if not self._sent and self._first_id() is None:
            return False
        batch = self._next_batch(self._batch_size)
        if batch:
            self._send(connection, confirms, batch)
        elif batch is None:
            connection.wait(lambda: False, _WHILE_ANOTHER_SENDS)
        return batch != []

    def _send_the_rest(self, connection: Connection, confirms: Confirms) -> None:
        """Only what is there now: other processors may keep adding."""
        with self._link.session() as session:
            last = outbox.last_id(session)
        # Early enough for the last batch's confirms, or the next processor would repeat it.
        now = time.monotonic()
        until = now + (connection.give_up_at - now) * _SHARE_FOR_SENDING
        while (first := self._first_id()) and first <= last and time.monotonic() < until:
            self._send_next(connection, confirms)
        if self._sent:
            self._next_batch(0)

    def _first_id(self) -> int | None:
        with self._link.session() as session:
            return outbox.first_id(session)

    def _next_batch(self, size: int) -> list[outbox.Unsent] | None:
        """Remove what was sent, and read on. None while it is another processor's turn."""
        with outbox.unsynced_transaction(self._link, _PATIENCE) as session:
            is_my_turn = named_locks.take(session, _DUTY, self.token)
            if self._sent:
                outbox.remove(session, self._sent)
            batch = outbox.oldest(session, size) if is_my_turn else None
            if batch == []:
                named_locks.release(session, _DUTY, self.token)
        self._sent = []
        return batch

    def _send(self, connection: Connection, confirms: Confirms, batch: list[outbox.Unsent]) -> None:
        confirms.expect(len(batch))
        try:
            for _, message_id, routing_key, body in batch:
                connection.publish(self._exchange, routing_key, body, message_id)
            connection.expect(lambda: not confirms.waiting, _CONFIRM_TIMEOUT)
        finally:
            self._sent = [message.id for message in batch[: confirms.accepted()]]
        if len(self._sent) < len(batch):
            raise BrokerError(
                f'{self.broker} refused a message for "{batch[len(self._sent)].routing_key}"; '
                "look for a queue that is full and set to reject-publish"
            )
        self.working()
        if len(batch) == self._batch_size:
            self._batch_size = min(self._batch_size * 2, _BATCH)
        else:
            connection.wait(lambda: self.stopping, _GATHER)
