"""A durable queue that collects a run's events, and is read once the run is over."""

from tests.support.peer import Peer, first_copies
from tests.support.waiting import wait_until


class Subscriber:
    def __init__(self, broker):
        self._peer = Peer(broker.url, "chaos")
        self._peer.connect()
        self._queue = self._peer.bind("task.*")
        self._peer.connection.close()
        self.settings = self._peer.settings

    def read(self):
        """The events without their repeats, in the order in which they arrived."""
        with self._peer as peer:
            count = peer.state(self._queue).message_count
            received = peer.read(self._queue)
            wait_until(lambda: len(received) >= count, "the events to be delivered")
        return [message.body for message in first_copies(received)]
