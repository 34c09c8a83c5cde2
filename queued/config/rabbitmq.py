"""The `[rabbitmq]` section."""

from typing import Literal

from pydantic import Field

from queued.config.fields import Name, Seconds
from queued.config.section import Section

Event = Literal["task.complete", "task.error", "task.cancelled"]


class Consume(Section):
    queue: Name = Field(description="The broker's queue to read.")
    model: Name = Field(description="The service that each message becomes a task for.")
    run_category: Name = Field("default", description="The category of those tasks.")
    deduplicate_for: Seconds = Field(
        86400, description="How long a repeat of a `message_id` adds no second task."
    )


class RabbitMQ(Section):
    url: str = Field(repr=False, description="The broker's AMQP URL.")
    exchange: Name = Field("queued", description="The durable topic exchange to publish to.")
    events: list[Event] = Field(
        ["task.complete", "task.error", "task.cancelled"], description="The events to send."
    )
    consume: list[Consume] = Field([], description="Queues whose messages become tasks.")
