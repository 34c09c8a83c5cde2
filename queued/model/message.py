"""Messages for the broker."""

import os
from typing import NamedTuple

from queued.model.errors import InvalidInput
from queued.model.values import MAX_NAME_LENGTH, check_name, dump_json


class Message(NamedTuple):
    message_id: str
    routing_key: str
    body: str


def new_message(routing_key: str, body: object) -> Message:
    if len(check_name(routing_key, "routing_key").encode()) > MAX_NAME_LENGTH:
        raise InvalidInput(f"routing_key is longer than the limit of {MAX_NAME_LENGTH} bytes")
    return Message(os.urandom(16).hex(), routing_key, dump_json(body, "body"))
