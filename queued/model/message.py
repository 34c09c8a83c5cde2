"""Builds the messages that go to the broker, and reads those that come from it."""

import hashlib
import os
from typing import Any, NamedTuple

from queued.model.errors import InvalidInput
from queued.model.values import MAX_NAME_LENGTH, VERBATIM, check_name, dump_json, load_object

ROUTING_KEYS = {"Complete": "task.complete", "Error": "task.error", "Cancelled": "task.cancelled"}
ID_LENGTH = 32


class Message(NamedTuple):
    """Holds a message that is to be published."""

    message_id: str
    routing_key: str
    body: str


def new_message(routing_key: str, body: object) -> Message:
    routing_key = check_broker_name(routing_key, "routing_key")
    return Message(new_ids(1)[0], routing_key, dump_json(body, "body", "message"))


def new_ids(count: int) -> list[str]:
    digits = os.urandom(count * ID_LENGTH // 2).hex()
    return [digits[start : start + ID_LENGTH] for start in range(0, len(digits), ID_LENGTH)]


def check_broker_name(name: str, what: str) -> str:
    """Check a name for the broker. AMQP limits names in bytes, not characters."""
    name = check_name(name, what)
    if len(name.encode()) > MAX_NAME_LENGTH:
        raise InvalidInput(f"{what} is longer than the limit of {MAX_NAME_LENGTH} bytes")
    return name


def read_payload(body: bytes) -> dict[str, Any]:
    return load_object(body.decode("utf-8-sig", "surrogateescape"), "the body", VERBATIM)


def deduplication_key(queue: str, message_id: str | bytes) -> str:
    """Return the `unique_key` that all copies of a message in that queue share."""
    raw = message_id.encode() if isinstance(message_id, str) else message_id
    digest = hashlib.sha256(queue.encode() + b"\0" + raw).hexdigest()
    return f"rabbitmq:{digest[:32]}"
