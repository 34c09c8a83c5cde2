"""Describes a task's log, and keeps the first and the last part of one start's."""

from collections import deque
from typing import Final, Literal, NamedTuple

KeepLogs = Literal["all", "failed", "none"]

HEAD_BYTES: Final = 16 * 1024
TAIL_BYTES: Final = 48 * 1024
# The levels of what is printed. Their text may end in the middle of a line, or have many lines.
STREAMS: Final = ("stdout", "stderr")
LEFT_OUT: Final = "(a part of the log is left out here)"

# How far past a limit a line may go before it is divided.
_LINE_BYTES = 4096
# What an entry counts as at least, so that empty lines cannot fill the memory.
_ENTRY_BYTES = 16


class Logged(NamedTuple):
    """Gives one record that a running task has logged, or something that it has printed."""

    task_id: int
    # In seconds since 1970.
    at: float
    level: str
    data: bytes
    # A command's output also goes into its error if it is stopped.
    is_command: bool = False


class Entry(NamedTuple):
    """Holds one record, or whole lines that were printed together."""

    at: float
    level: str
    data: bytes

    @property
    def size(self) -> int:
        return max(_ENTRY_BYTES, len(self.data) + 1)


class Excerpt(NamedTuple):
    """Holds what is new in a log. With `has_gap`, something is missing before its tail."""

    head: list[Entry]
    has_gap: bool
    tail: list[Entry]


def shortened(data: bytes) -> bytes:
    """Drop the middle of a text that is longer than any log keeps."""
    head, tail = HEAD_BYTES + _LINE_BYTES, TAIL_BYTES + _LINE_BYTES
    if len(data) <= head + tail:
        return data
    return b"\n".join([data[:head], LEFT_OUT.encode(), data[-tail:]])


class LogWindow:
    """Collects one start's log until it is taken, in bounded memory."""

    def __init__(self) -> None:
        # The size of what has not been taken yet.
        self.size = 0
        self._head_room = HEAD_BYTES
        self._head: list[Entry] = []
        self._tail: deque[Entry] = deque()
        self._tail_size = 0
        self._has_gap = False
        # By stream, the beginning of a line that has not ended.
        self._unfinished: dict[str, Entry] = {}

    @property
    def has_unfinished_line(self) -> bool:
        return bool(self._unfinished)

    def add(self, at: float, level: str, data: bytes) -> None:
        if level in STREAMS:
            earlier = self._unfinished.pop(level, None)
            began, text = (earlier.at, earlier.data + data) if earlier else (at, data)
            data, newline, rest = text.rpartition(b"\n")
            if len(rest) > HEAD_BYTES:
                data = text
            elif rest:
                self._unfinished[level] = Entry(at if newline else began, level, rest)
                if not newline:
                    return
        self._append(Entry(at, level, data))

    def take(self, unfinished_before: float) -> Excerpt:
        """Remove what is new. That includes any line that began before this time."""
        for entry in list(self._unfinished.values()):
            if entry.at < unfinished_before:
                self._append(self._unfinished.pop(entry.level))
        tail = list(self._tail)
        if (excess := self._tail_size - TAIL_BYTES) > _LINE_BYTES:
            tail[0] = _divided(tail[0], excess - _LINE_BYTES)[1] or tail[0]
            self._has_gap = True
        excerpt = Excerpt(self._head, self._has_gap, tail)
        self._head, self._tail, self._has_gap = [], deque(), False
        self.size = self._tail_size = 0
        return excerpt

    def _append(self, entry: Entry) -> None:
        rest: Entry | None = entry
        if self._head_room > 0:
            first, rest = _divided(entry, self._head_room)
            self._head.append(first)
            self._head_room -= first.size
            self.size += first.size
        if rest:
            before = self._tail_size
            self._tail.append(rest)
            self._tail_size += rest.size
            while self._tail_size - self._tail[0].size >= TAIL_BYTES:
                self._tail_size -= self._tail.popleft().size
                self._has_gap = True
            self.size += self._tail_size - before


def _divided(entry: Entry, size: int) -> tuple[Entry, Entry | None]:
    """Divide an entry at the end of the line that reaches this size, or else within that line."""
    if len(entry.data) <= size:
        return entry, None
    end = entry.data.find(b"\n", size, size + _LINE_BYTES)
    end = size + _LINE_BYTES if end < 0 else end
    rest = entry.data[end:].removeprefix(b"\n")
    return entry._replace(data=entry.data[:end]), entry._replace(data=rest) if rest else None
