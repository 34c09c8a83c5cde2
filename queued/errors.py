"""Defines the errors that queued raises, and the one that a service raises to fail."""

from collections.abc import Iterable


class QueuedError(Exception):
    """Serves as the base of queued's errors. The message names the cause and the remedy."""


class InvalidInput(QueuedError, ValueError):
    """An argument was refused, and nothing was stored."""


class StillUndoing(InvalidInput):
    """A workflow cannot be retried yet, because it has undo tasks that are unfinished."""


class ConfigError(QueuedError):
    """The configuration is wrong, or the services cannot load."""


class DatabaseError(QueuedError):
    """The database cannot be reached, or refused a statement."""


class Conflict(DatabaseError):
    """Another transaction was in the way. Trying again is safe."""


class SerializationFailure(Conflict):
    """A transaction that reads from one snapshot needed rows that have changed since."""


class Refused(DatabaseError):
    """A statement was refused for what it would store or read, so trying it again will not help.

    A constraint, a trigger or a value out of range causes it. Any other DatabaseError is transient.
    """


class TooLarge(Refused):
    """A statement is larger than the server accepts."""


class SchemaError(QueuedError):
    """The tables are missing, of another version, or not queued's."""


class OlderProcessorRunning(SchemaError):
    """The tables cannot be upgraded, because a processor of an older release holds a lease."""


class LeaseLost(QueuedError):
    """Another processor took over, so what this one writes is refused."""


class TaskNotFound(QueuedError, LookupError):
    """No task has that id."""

    def __str__(self) -> str:
        return f"there is no task {self.args[0]}; it may have been deleted by cleanup"


class WaitTimeout(QueuedError, TimeoutError):
    """A wait has run out of time: for a task, which stays in the queue, or for a signal."""


class Fail(Exception):
    """Raise it in a service to fail the task for good, whatever trials remain."""


class InvalidPayload(Fail):
    """The payload is not a JSON object, or does not fit the service's type."""


class CheckpointError(QueuedError, Fail):
    """A checkpoint, a wait, a call or an undo was misused, which fails the task for good."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the end of an error message that names near matches, or "" if there are none."""
    from difflib import get_close_matches

    matches = " or ".join(f'"{match}"' for match in get_close_matches(word, list(known), n=2))
    return f"; did you mean {matches}?" if matches else ""
