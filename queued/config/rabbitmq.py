"""Defines the settings in `[rabbitmq]`."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from queued.config.fields import Name, Seconds, Section
from queued.domain.message import ROUTING_KEYS, check_broker_name
from queued.errors import suggest

Event = Literal["task.complete", "task.error", "task.cancelled"]
BrokerName = Annotated[str, AfterValidator(lambda name: check_broker_name(name, "the name"))]

# Leaves room for the names that are derived from it.
_MAX_EXCHANGE_BYTES = 200


def _check_event(name: object) -> object:
    known = list(ROUTING_KEYS.values())
    if name not in known:
        remedy = suggest(str(name).lower(), known) or f"; the events are {', '.join(known)}"
        raise ValueError(f'"{name}" is not an event{remedy}')
    return name


class Consume(Section):
    """Holds one `[[rabbitmq.consume]]` entry: a queue whose messages become tasks."""

    queue: BrokerName = Field(description="The broker's queue to read.")
    model: Name = Field(description="The service that each message becomes a task for.")
    run_category: Name = Field("default", description="The category of those tasks.")
    deduplicate_for: Seconds = Field(
        86400, description="How long a repeat of a `message_id` adds no second task; 0 is never."
    )
    declare: bool = Field(True, description="Create the queue, as a durable one, if it is missing.")
    arguments: dict[str, bool | int | str] = Field(
        {}, description="The arguments that it is created with, such as `x-queue-type`."
    )
    bind: list[BrokerName] = Field([], description="Routing key patterns to bind the queue with.")
    exchange: BrokerName | None = Field(
        None, description="The exchange to bind it to, if not the one of `[rabbitmq]`."
    )


class RabbitMQ(Section):
    """Holds `[rabbitmq]`: the broker, and what is sent to it and read from it."""

    url: str = Field(repr=False, description="The broker's AMQP URL.")
    exchange: BrokerName = Field("queued", description="The durable topic exchange to publish to.")
    events: list[Annotated[Event, BeforeValidator(_check_event)]] = Field(
        ["task.complete", "task.error", "task.cancelled"], description="The events to send."
    )
    consume: list[Consume] = Field([], description="Queues whose messages become tasks.")

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        try:
            parts = urlsplit(url.strip())
            is_amqp = parts.scheme in ("amqp", "amqps") and parts.hostname and parts.port != 0
            if is_amqp and "@" not in parts.path + parts.query + parts.fragment:
                return url.strip()
        except ValueError:
            pass
        # The URL is not repeated: a password in it may not be recognised as one.
        raise ValueError(
            "it should look like amqp://user:password@host/vhost, or amqps:// for TLS, "
            "with any @, /, ? or # in the password percent-encoded"
        )

    @field_validator("exchange")
    @classmethod
    def _check_exchange(cls, name: str) -> str:
        if len(name.encode()) > _MAX_EXCHANGE_BYTES:
            raise ValueError(f"the name is longer than the limit of {_MAX_EXCHANGE_BYTES} bytes")
        return name

    @field_validator("consume", mode="before")
    @classmethod
    def _refuse_single_brackets(cls, given: object) -> object:
        if isinstance(given, dict):
            raise ValueError("write [[rabbitmq.consume]], with two brackets, for each queue")
        return given

    @field_validator("consume")
    @classmethod
    def _refuse_duplicate_queues(cls, entries: list[Consume]) -> list[Consume]:
        names = [entry.queue for entry in entries]
        if duplicate := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(
                f'the queue "{duplicate}" is named twice; give each entry its own queue'
            )
        return entries
