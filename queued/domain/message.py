"""Builds the messages that go to the broker, and reads those that come from it."""

import base64
import hashlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from queued.errors import InvalidInput
from queued.payloads.values import (
    MAX_JSON_BYTES,
    MAX_NAME_LENGTH,
    VERBATIM,
    check_name,
    dump_json,
    load_object,
)

ROUTING_KEYS = {"Complete": "task.complete", "Error": "task.error", "Cancelled": "task.cancelled"}
ID_LENGTH = 32
# In base64 and quotes, so many bytes are within the limit of a payload.
_PART_BYTES = MAX_JSON_BYTES // 4 * 3 - 3
_QUOTED_BYTES = 500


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


def payloads_keeping(body: bytes) -> Iterator[list[tuple[str, str]]]:
    """Yield the ways to keep a bad message's body, the plainest first.

    Each is a list of payloads, with a remark on what each holds. The last way is valid JSON within
    the limit, which a database is least likely to refuse. It is no object, so it can never run.
    """
    if b"\0" not in body and (text := body.decode(errors="replace")).encode() == body:
        yield [(text, "The payload is the message's body.")]
    starts = range(0, len(body) or 1, _PART_BYTES)
    parts = []
    for number, start in enumerate(starts, 1):
        encoded = base64.b64encode(body[start : start + _PART_BYTES]).decode()
        which = f"part {number} of {len(starts)} of " if len(starts) > 1 else ""
        remark = f"The payload is {which}the message's body, in base64. The body begins: "
        parts.append((f'"{encoded}"', remark + repr(body[:_QUOTED_BYTES])))
    yield parts


def deduplication_key(queue: str, message_id: str | bytes, content: bytes = b"") -> str:
    """Return the `unique_key` of that queue's messages with this id, and any given content."""
    raw = message_id.encode() if isinstance(message_id, str) else message_id
    digest = hashlib.sha256(queue.encode() + b"\0" + raw + content).hexdigest()
    return f"rabbitmq:{digest[:32]}"
