"""Wraps one connection to the broker, and gives it the thread that drives it and reconnects.

It is built on pika's event loop: the thread-safe connection takes three times the CPU per message,
and that would be taken from the processor.
"""

import contextlib
import math
import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from queued.config.settings import RabbitMQ
from queued.domain.message import new_ids
from queued.errors import ConfigError, QueuedError
from queued.logs import Backoff, LogThrottle

_CONNECT_TIMEOUT = 5
_REPLY_TIMEOUT = 10
_CLOSE_TIMEOUT = 1
# The broker gives up on a silent peer after two of these, and hands its messages to the next.
_HEARTBEAT = 15
_NOT_FOUND = 404
_PERSISTENT = 2
_REMEDIES = {
    "Login was refused": "check the user and the password in [rabbitmq] url",
    "NOT_ALLOWED": "check the virtual host in [rabbitmq] url, and the user's access to it",
    "ACCESS_REFUSED": (
        "give the user configure, write and read permission for that name, with rabbitmqctl "
        "set_permissions; some brokers ask for configure even if it exists"
    ),
    "NOT_FOUND": "create it, or correct its name in [rabbitmq]",
    "max size": "raise the broker's max_message_size",
    "CERTIFICATE": "check the host name, or name the authority's certificate in SSL_CERT_FILE",
}


class BrokerError(QueuedError):
    """Reports that the broker cannot be reached, or refused something."""


class Broker:
    """Holds a broker's connection parameters. As text it names the broker, without the password."""

    def __init__(self, url: str) -> None:
        try:
            import pika
        except ImportError:
            raise ConfigError(
                "[rabbitmq] needs pika; install queued with its extra, queued[rabbitmq]: "
                "run pip install '.[rabbitmq]' in its clone"
            ) from None
        try:
            self.parameters = given = pika.URLParameters(url)
        except (ValueError, TypeError, SyntaxError, OSError):
            raise ConfigError(
                "the options after the ? in [rabbitmq] url are not valid; "
                "write them as pika's URLParameters does, as in ?heartbeat=30"
            ) from None
        # Many write the default virtual host as amqp://host//.
        given.virtual_host = given.virtual_host or "/"
        if given.heartbeat is None:
            given.heartbeat = _HEARTBEAT
        given.client_properties = {"connection_name": "queued", **(given.client_properties or {})}
        # Accept any size: a message that pika refuses cannot be rejected, and returns for ever.
        given.max_inbound_message_body_size = given.MAX_INBOUND_MESSAGE_BODY_SIZE_LIMIT

    def __str__(self) -> str:
        given = self.parameters
        scheme = "amqps" if given.ssl_options else "amqp"
        virtual_host = "" if given.virtual_host == "/" else quote(given.virtual_host, safe="")
        return f"the broker {scheme}://{given.host}:{given.port}/{virtual_host}"


class Connection:
    """Offers blocking calls, with timeouts, on one connection and its channel.

    Other threads may use only `interrupt` and `give_up_at`.
    """

    def __init__(self, broker: Broker) -> None:
        import pika

        self.broker = broker
        # On the monotonic clock. No wait goes on after it.
        self.give_up_at = math.inf
        self.channel: Any = None
        self._failure: object = None
        self._properties = pika.BasicProperties
        self._pika: Any = pika.SelectConnection(
            broker.parameters, on_open_error_callback=self._fail, on_close_callback=self._fail
        )
        self._loop = self._pika.ioloop
        self._loop.activate_poller()

    def open(self) -> None:
        self.expect(lambda: self._pika.is_open, _CONNECT_TIMEOUT)
        self._open_channel()

    def close(self) -> None:
        """Close the connection, first sending what is buffered if the broker takes it soon."""
        if self._pika.is_open:
            if self.channel:
                # Keep pika from cancelling the consumers first. A quorum queue would then requeue
                # out of order, and any queue would look free while we still hold its messages.
                self.channel._consumers.clear()
            self._pika.close()
            self._run(lambda: self._pika.is_closed, _CLOSE_TIMEOUT)
        if not self._pika.is_closed:
            # pika has no public way to hang up on a broker that does not answer.
            self._pika._terminate_stream(BrokerError("no answer"))
            self._run(lambda: self._pika.is_closed, _CLOSE_TIMEOUT)
        self._loop.close()

    def interrupt(self) -> None:
        """Make a `wait` in progress check its condition again."""
        self._loop.add_callback_threadsafe(_nothing)

    def wait(self, condition: Callable[[], object], seconds: float) -> bool:
        """Serve the connection until `condition` holds. False if the time ran out first."""
        self._run(lambda: condition() or self._is_lost(), seconds)
        if self._is_lost():
            raise BrokerError(self._explain())
        return bool(condition())

    def expect(self, condition: Callable[[], object], seconds: float) -> None:
        if not self.wait(condition, seconds):
            raise BrokerError(
                f"{self.broker} did not answer within {seconds} s; check its state and the network"
            )

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call one of the channel's methods, and return the broker's reply."""
        replies: list[Any] = []
        getattr(self._open(), method)(*arguments, **options, callback=replies.append)
        self.expect(lambda: replies, _REPLY_TIMEOUT)
        return replies[0].method

    def ensure(self, method: str, name: str, **options: Any) -> None:
        """Declare a durable queue or exchange. One that exists is used as it is.

        This may replace the channel, so it comes first.
        """
        try:
            self.call(method, name, passive=True)
        except BrokerError:
            if getattr(self._failure, "reply_code", None) != _NOT_FOUND:
                raise
            self._failure = None
            self._open_channel()
            self.call(method, name, durable=True, **options)

    def consume(self, queue: str, receive: Callable[..., object], **options: Any) -> None:
        """Subscribe to a queue. `receive` is given each delivery, its properties and its body."""
        gone = f'the queue "{queue}" was deleted or has moved'
        self._open().add_on_cancel_callback(lambda _: self._fail(None, gone))
        self.call("basic_consume", queue, lambda _, *message: receive(*message), **options)

    def publish(
        self,
        exchange: str,
        routing_key: str,
        body: str,
        message_id: str,
        headers: dict[str, str] | None = None,
    ) -> None:
        properties = self._properties(
            "application/json",
            delivery_mode=_PERSISTENT,
            message_id=message_id,
            headers=headers or None,
        )
        self._open().basic_publish(exchange, routing_key, body, properties)

    def on_blocked(self, tell: Callable[[str], object]) -> None:
        self._pika.add_on_connection_blocked_callback(lambda _, frame: tell(frame.method.reason))

    def _open(self) -> Any:
        if not self.channel.is_open:
            raise BrokerError(self._explain())
        return self.channel

    def _open_channel(self) -> None:
        self.channel = self._pika.channel()
        self.channel.add_on_close_callback(self._fail)
        self.expect(lambda: self.channel.is_open, _REPLY_TIMEOUT)

    def _run(self, condition: Callable[[], object], seconds: float) -> None:
        until = time.monotonic() + seconds
        timer = self._loop.call_later(seconds, _nothing)
        while not condition() and time.monotonic() < until:
            self._loop.poll()
            self._loop.process_timeouts()
        self._loop.remove_timeout(timer)

    def _is_lost(self) -> bool:
        return self._failure is not None or time.monotonic() >= self.give_up_at

    def _fail(self, _source: object, reason: object) -> None:
        self._failure = self._failure or reason

    def _explain(self) -> str:
        if self._failure is None:
            return f"{self.broker} did not answer before the time to stop"
        if isinstance(self._failure, str):
            return f"{self.broker}: {self._failure}"
        cause = _root_cause(self._failure)
        remedies = (remedy for sign, remedy in _REMEDIES.items() if sign in cause)
        remedy = next(remedies, "check that it is running, and [rabbitmq] url")
        return f"{self.broker}: {cause}; {remedy}"


def check_broker(settings: RabbitMQ) -> str:
    """Connect once, and say so. Raises an error that names the cause if that fails."""
    broker = Broker(settings.url)
    with contextlib.closing(Connection(broker)) as connection:
        connection.open()
    return f"{broker} answers"


def _root_cause(error: Any) -> str:
    """Return the innermost error's text. pika wraps it in up to three others, each differently."""
    inner = [
        *getattr(error, "exceptions", ())[-1:],
        getattr(error, "exception", None),
        error.__cause__,
        *error.args[:1],
    ]
    for candidate in inner:
        if isinstance(candidate, BaseException):
            return _root_cause(candidate)
    text = getattr(error, "reply_text", None) or getattr(error, "strerror", None) or str(error)
    return str(text).rstrip(".") or type(error).__name__


def _nothing() -> None:
    pass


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
