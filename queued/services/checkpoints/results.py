"""Turns a checkpoint's or a call's outcome into what is stored, and back into what was returned."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from queued.domain import task
from queued.domain.checkpoints import SLEEP, Record
from queued.domain.services import main_function
from queued.errors import Fail, InvalidInput, WaitTimeout
from queued.payloads.values import dump_json, is_plain_json, load_json
from queued.services.payloads import Reader, read_plain, result_reader


class TaskFailed(task.TaskFailed, Fail):
    """A called task has no result to give. Uncaught, that fails its caller for good."""


def stored_forms(value: object, read: Reader, what: str) -> tuple[str, str | None]:
    """Return a result as JSON and, if `read` would change that, with its classes."""
    text = dump_json(value, what)
    if read is read_plain and is_plain_json(value):
        return text, None
    from queued.payloads.typed_values import dump_typed, is_same

    try:
        if is_same(value, read(text)):
            return text, None
    except InvalidInput:
        return text, None  # The call is recorded all the same, and reading it says what is wrong.
    try:
        return text, dump_typed(value)
    except InvalidInput as error:
        raise InvalidInput(
            f"{what} would come back changed: {error}; return plain values or a dataclass"
        ) from None


def value_of(read: Reader, text: str | None, typed: str | None) -> Any:
    if typed is None:
        return read(text or "null")
    from queued.payloads.typed_values import load_typed

    return load_typed(typed)


def typed_result(value: object) -> str | None:
    """Return a called task's result with its classes, if it has any that can be kept."""
    from queued.payloads.typed_values import dump_typed, is_same

    with suppress(InvalidInput):
        if not is_same(value, read_plain(dump_json(value, "the result", "result"))):
            return dump_typed(value)
    return None


def of_checkpoint(read: Reader, record: Record) -> Any:
    """Return a checkpoint's result, or the exception that its function has raised."""
    if record.error is None:
        return value_of(read, record.value, record.typed)
    from queued.payloads.exceptions import load_exception

    return load_exception(record.error)


def of_wait(name: str, record: Record) -> Any:
    """Return what a sleep or a wait that is over gives to the service."""
    if record.kind == SLEEP:
        return None
    if record.value is None:
        raise WaitTimeout(f'the signal "{name}" did not come in time')
    return load_json(record.value, f'the value of the signal "{name}"')


def readers_for(tasks: Iterable[Mapping[str, Any]]) -> list[Reader]:
    """Return how to read each task's result: as its service's return type, if that is known."""
    known: dict[Callable[..., Any] | None, Reader] = {None: read_plain}
    functions = [main_function(each["model"]) for each in tasks]
    known |= {each: result_reader(each) for each in set(functions) if each}
    return [known[each] for each in functions]


def picker(return_errors: bool | None = None) -> Callable[[list[Any]], Any]:
    """Return how to make `call_many`'s value from its outcomes or, given None, that of `call`."""

    def pick(outcomes: list[Any]) -> Any:
        for each in () if return_errors else outcomes:
            if isinstance(each, TaskFailed):
                raise each
        return outcomes[0] if return_errors is None else outcomes

    return pick


def of_call(readers: Sequence[Reader], record: Record) -> list[Any]:
    """Return each child's result, or a TaskFailed in its place."""
    results = record.results or []
    if len(results) != int(record.value or 0):
        raise InvalidInput("one of its children has been deleted; retry with --from-start")
    if len(results) != len(readers):
        raise InvalidInput(
            f"it was recorded with {len(results):,} tasks, and is now given {len(readers):,}; "
            "make the list in a checkpoint, so that every run has the same"
        )
    return [
        TaskFailed(task.TaskRecord.from_row(each)) if type(each) is dict else value_of(read, *each)
        for read, each in zip(readers, results, strict=True)
    ]
