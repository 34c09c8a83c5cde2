"""Reads the lines of JSON that a command writes to QUEUED_OUTPUT. Each names a call."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from inspect import Parameter, signature
from types import new_class
from typing import Any

from queued.domain.execution import Snooze
from queued.errors import Fail, InvalidInput, suggest
from queued.payloads.values import MAX_JSON_BYTES, USER_INPUT, Unstorable, check_name
from queued.services.task import Task

TASK_CALLS = ("add_child", "update_meta", "progress", "publish", "log")
OUTCOMES = ("snooze", "fail", "error", "result", "unstorable_result")

# This leaves room for a payload and meta_data at their limit, written with escapes.
_MAX_LINE_BYTES = 4 * MAX_JSON_BYTES
_LEVELS = ("debug", "info", "warning", "error", "critical")


class CommandFailed(Exception):
    """Fails a trial whose command could not start, did not succeed, or wrote an invalid line."""


def check_length(line: bytes | bytearray) -> None:
    if len(line) > _MAX_LINE_BYTES:
        raise InvalidInput("it is longer than the limit of 32 MiB; pass a file's name")


def parse(line: bytes | bytearray) -> Any:
    """Return a line's JSON value."""
    try:
        text = line.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise InvalidInput("it is not UTF-8; convert it before you write it") from None
    try:
        return USER_INPUT.decode(text)
    except InvalidInput:
        raise
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is too deep or has too long a number")
        raise InvalidInput(
            f"{text!r:.60} is not JSON ({cause}); write one whole object on each line"
        ) from None


def is_blank(line: bytes | bytearray) -> bool:
    return not line.removeprefix(b"\xef\xbb\xbf").strip()


def call_in(line: object, known: Sequence[str]) -> tuple[str, Any]:
    """Return the name of a line's call, which is one of those known, and its value."""
    if isinstance(line, dict) and line.keys() == {"snooze", "limit"}:
        given = line["snooze"] if isinstance(line["snooze"], dict) else {"seconds": line["snooze"]}
        return "snooze", given | {"limit": line["limit"]}
    if not isinstance(line, dict) or len(line) != 1:
        raise InvalidInput('it must be an object with one key, as in {"progress": {"done": 3}}')
    ((name, value),) = line.items()
    if name not in known:
        remedy = suggest(name[:60], known) or f"; the calls are {', '.join(known)}"
        raise InvalidInput(f'unknown call "{name:.60}"{remedy}')
    return name, value


def outcome(name: str, value: Any) -> Any:
    """Return what one of the OUTCOMES stands for: a result, or an exception."""
    if name == "result":
        return value
    if name == "unstorable_result":
        if not isinstance(value, str):
            raise InvalidInput("unstorable_result takes the cause as text")
        return Unstorable(value)
    if name == "fail":
        if not isinstance(value, str):
            raise InvalidInput('fail takes the reason as text, as in {"fail": "no such order"}')
        return Fail(value)
    if name == "snooze":
        arguments = value if isinstance(value, dict) else {"seconds": value}
        return Snooze(**checked(name, Snooze, arguments))
    return _error(**checked(name, _error, value))


def call_task(task: Task, name: str, value: Any) -> None:
    """Make one of the TASK_CALLS."""
    function = _log if name == "log" else getattr(Task, name)
    function(task, **checked(name, function, value))


def _log(task: Task, /, message: object, level: object = "info", fields: object = None) -> None:
    if level not in _LEVELS:
        raise InvalidInput(f"the level of a log line must be one of {', '.join(_LEVELS)}")
    if not isinstance(fields := fields or {}, dict) or "self" in fields:
        raise InvalidInput('the fields of a log line must be an object, without the key "self"')
    getattr(task.log.bind(**fields), str(level))(str(message))


def _error(
    message: object,
    type: object = "CommandFailed",
    trace: object = "",
    final: bool = False,
    data: object = None,
) -> Exception:
    """Return an exception for an `error` line. The name of its class becomes the error_type."""
    if not (isinstance(message, str) and isinstance(trace, str)):
        raise InvalidInput("the message and the trace of an error must be text")
    bases = (CommandFailed, Fail) if final else (CommandFailed,)
    kind = new_class(check_name(type, "type"), bases)
    error: Exception = kind(f"{message.strip() or '(no message)'}\n\n{trace}".strip())
    # A checkpoint's record keeps this, so that a later run can throw the error's like.
    vars(error)["data"] = data
    return error


@lru_cache
def _parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    """Return the parameters that a line may give, which leaves out the task."""
    return {
        name: each
        for name, each in signature(function).parameters.items()
        if name != "self" and each.kind != each.POSITIONAL_ONLY
    }


def checked(name: str, function: Callable[..., Any], given: Any) -> dict[str, Any]:
    """Return a line's value as the function's keyword arguments, or say why it cannot be that."""
    parameters = _parameters(function)
    if not isinstance(given, dict):
        raise InvalidInput(f"{name} takes an object, whose keys are {', '.join(parameters)}")
    for key, value in given.items():
        if key not in parameters:
            remedy = suggest(key[:60], parameters) or f"; its keys are {', '.join(parameters)}"
            raise InvalidInput(f'{name} has no key "{key:.60}"{remedy}')
        is_flag = isinstance(parameters[key].default, bool)
        names_limit = function is Snooze and isinstance(value, str)
        if is_flag and value not in (True, False, None) and not names_limit:
            raise InvalidInput(f"{key} must be true or false, not {value!r:.60}")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in given:
            raise InvalidInput(f'{name} needs the key "{key}"')
    return given
