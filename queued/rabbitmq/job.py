"""A thread that does one job over its own connection, and reconnects whenever that fails."""

import math
import random
import threading
import time
from abc import ABC, abstractmethod
from typing import Any

from queued.model.errors import QueuedError
from queued.model.message import new_ids
from queued.rabbitmq.connection import Broker, Connection

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_REMINDER = 300


class Job(ABC):
    # What the log says when the job fails, and when it works again.
    failing: str
    resumed: str

    def __init__(self, broker: Broker, log: Any) -> None:
        self.broker = broker
        self.log = log
        (self.token,) = new_ids(1)
        self.stopping = False
        self._give_up_at = math.inf
        self._connection: Connection | None = None
        self._pause = _FIRST_PAUSE
        self._retry_now = threading.Event()
        self._complaints: dict[str, float] = {}
        self._thread = threading.Thread(target=self._run, name="queued-rabbitmq", daemon=True)

    @abstractmethod
    def serve(self, connection: Connection) -> None:
        """Work until `stopping`."""

    def has_last_words(self) -> bool:
        """Whether a stop is worth one more attempt to connect."""
        return False

    def failed(self) -> None:  # noqa: B027
        """Called after each attempt that failed."""

    def ended(self) -> None:  # noqa: B027
        """Called last, in the thread."""

    def start(self) -> None:
        self._thread.start()

    def ask_to_stop(self, give_up_at: float) -> None:
        self._give_up_at = give_up_at
        if connection := self._connection:
            connection.give_up_at = give_up_at
        self.stopping = True
        self.hurry()

    def join(self) -> None:
        """Wait no longer than `ask_to_stop` allowed, whatever the thread hangs on."""
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(max(0, self._give_up_at - time.monotonic()))
        self.interrupt()

    def interrupt(self) -> None:
        if connection := self._connection:
            connection.interrupt()

    def hurry(self) -> None:
        """Like `interrupt`, but it also ends the pause between two attempts."""
        self._retry_now.set()
        self.interrupt()

    def complain(self, error: str) -> None:
        """Log each cause once, and then only as a reminder."""
        now = time.monotonic()
        self._complaints = {e: at for e, at in self._complaints.items() if now - at < _REMINDER}
        if error not in self._complaints:
            self._complaints[error] = now
            self.log.warning(self.failing, error=error)

    def working(self) -> None:
        self._pause = _FIRST_PAUSE
        if self._complaints:
            self._complaints = {}
            self.log.info(self.resumed)

    def back_off(self) -> float:
        pause, self._pause = self._pause, min(self._pause * 2, _LONGEST_PAUSE)
        return pause * random.uniform(0.7, 1)

    def _run(self) -> None:
        while not self._attempt() and not self.stopping:
            self._retry_now.wait(self.back_off())
            self._retry_now.clear()
            if self.stopping and not self.has_last_words():
                break
        self.ended()

    def _attempt(self) -> bool:
        try:
            self._connection = connection = Connection(self.broker)
            try:
                connection.give_up_at = self._give_up_at
                connection.open()
                self.serve(connection)
            finally:
                self._connection = None
                connection.close()
        except Exception as error:  # Whatever it is, the job must go on.
            self.complain(str(error) if isinstance(error, QueuedError) else repr(error))
            self.failed()
            return False
        return True
