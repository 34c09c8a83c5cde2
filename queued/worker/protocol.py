"""Messages between a processor and a worker: tuples of plain data, each behind its length.

The processor writes to a socket. The worker writes each message to a pipe as it happens, and
rings, with one byte on the socket, only when it needs attention. So a report survives the worker's
death, yet the processor is not woken for every task.
"""

import marshal
import struct
from typing import Any, Final

# To a worker: its settings first, then batches, and answers to its questions.
# From a worker, with what follows the kind:
READY: Final = 0  # the services' options, and their targets
BROKEN: Final = 1  # why the services cannot load
BEGAN: Final = 2  # the instant at which the batch began
ENDED: Final = 3  # the instant, whether the lane's part ends here, the outcome
IDLE: Final = 4
META: Final = 5
PROGRESS: Final = 6
QUESTION: Final = 7

HEADER = struct.Struct("<I")


def encode(message: Any) -> bytes:
    body = marshal.dumps(message)
    return HEADER.pack(len(body)) + body


def decode(buffer: bytearray) -> list[Any]:
    """Take the whole messages off the front of the buffer."""
    messages, start, size = [], 0, len(buffer)
    while start + HEADER.size <= size:
        end = start + HEADER.size + HEADER.unpack_from(buffer, start)[0]
        if end > size:
            break
        messages.append(marshal.loads(buffer[start + HEADER.size : end]))
        start = end
    del buffer[:start]
    return messages
