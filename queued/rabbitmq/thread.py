"""Provides the base class of the threads that talk to the broker."""

import math
import random
import threading
import time
from abc import ABC, abstractmethod
from typing import Any

from queued.domain.message import new_ids
from queued.errors import QueuedError
from queued.logs.outage import Backoff, LogThrottle
from queued.rabbitmq.connection import Broker, Connection


class ReconnectingThread(ABC):
    """Runs `serve` over its own connection, and reconnects with a backoff whenever that fails."""

    # What the log says when the thread's work fails, and when it works again.
    failure_event: str
    recovery_event: str

    def __init__(self, broker: Broker, log: Any) -> None:
        self.broker = broker
        self.log = log
        (self.token,) = new_ids(1)
        self.stopping = False
        self._give_up_at = math.inf
        self._connection: Connection | None = None
        self._backoff = Backoff(first=0.1, longest=5.0)
        self._skip_delay = threading.Event()
        self._log_throttle = LogThrottle(reminder=300, clock=time.monotonic)
        self._thread = threading.Thread(target=self._run, name="queued-rabbitmq", daemon=True)

    @abstractmethod
    def serve(self, connection: Connection) -> None:
        """Work until `stopping`."""

    def needs_final_flush(self) -> bool:
        """Tell whether to try connecting once more when asked to stop during an outage."""
        return False

    def after_failure(self) -> None:  # noqa: B027
        """Do what the subclass needs after each attempt that failed."""

    def on_exit(self) -> None:  # noqa: B027
        """Release what the subclass holds. The thread calls it last."""

    def start(self) -> None:
        self._thread.start()

    def ask_to_stop(self, give_up_at: float) -> None:
        self._give_up_at = give_up_at
        if connection := self._connection:
            connection.give_up_at = give_up_at
        self.stopping = True
        self.retry_now()

    def join(self) -> None:
        """Wait no longer than `ask_to_stop` allowed, whatever the thread hangs on."""
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(max(0, self._give_up_at - time.monotonic()))
        self.interrupt()

    def interrupt(self) -> None:
        if connection := self._connection:
            connection.interrupt()

    def retry_now(self) -> None:
        """Interrupt the current wait, and also the delay between two attempts."""
        self._skip_delay.set()
        self.interrupt()

    def log_error_once(self, error: str) -> None:
        """Log each cause once, and then only as a reminder."""
        if self._log_throttle.allows(error):
            self.log.warning(self.failure_event, error=error)

    def on_success(self) -> None:
        """Reset the backoff, and log the recovery if a failure was logged."""
        self._backoff.reset()
        if self._log_throttle.reset():
            self.log.info(self.recovery_event)

    def retry_delay(self) -> float:
        return self._backoff.next_delay() * random.uniform(0.7, 1)

    def _run(self) -> None:
        while not self._attempt() and not self.stopping:
            self._skip_delay.wait(self.retry_delay())
            self._skip_delay.clear()
            if self.stopping and not self.needs_final_flush():
                break
        self.on_exit()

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
        except Exception as error:  # No error may end the thread.
            self.log_error_once(str(error) if isinstance(error, QueuedError) else repr(error))
            self.after_failure()
            return False
        return True
