"""Checks the input of a task that is about to be added, and converts it to its stored form."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from queued.domain.services import check_payload, django_options, is_django_task, service_id
from queued.errors import InvalidInput, suggest
from queued.parsing.times import Duration, Moment, parse_duration, parse_instant
from queued.payloads.values import check_integer, check_name, dump_object

# Only the keys that were given. Instants are seconds since the epoch, and JSON is text.
NewTask = dict[str, Any]


class OptionsButPriority(TypedDict, total=False):
    """Lists the keywords of `add` that Django's `using` does not have itself."""

    run_category: str | None
    meta_data: object
    run_at: Moment | None
    delay: Duration | None
    max_executions: int | None
    timeout: Duration | None
    deadline: Moment | None
    unique_key: str | None
    unique_for: Duration | None
    debounce: Duration | None
    debounce_max: Duration | None
    break_on_child_fail: bool | None


class TaskOptions(OptionsButPriority, total=False):
    """Lists the keywords of `add`: the table's input columns, and the durations beside them."""

    priority: int | None


class ChildOptions(TypedDict, total=False):
    """Lists the keywords of `add_child`, for its overloads."""

    run_category: str | None
    priority: int | None
    delay: Duration | None
    run_at: Moment | None
    max_executions: int | None
    timeout: Duration | None
    deadline: Moment | None
    meta_data: Mapping[str, Any] | None
    break_on_child_fail: bool | None


def _named(read: Callable[[Any], float]) -> Callable[[Any, str], float]:
    """Wrap a parser so that its errors name the option."""

    def check(value: Any, what: str) -> float:
        try:
            return read(value)
        except InvalidInput as error:
            raise InvalidInput(f"{what}: {error}") from None

    return check


_duration = _named(parse_duration)
_instant = _named(lambda value: parse_instant(value).timestamp())


def check_timeout(value: Any, what: str) -> float:
    if seconds := _duration(value, what):
        return seconds
    raise InvalidInput(f"{what} must be more than 0; leave it out for no limit")


def _flag(value: Any, what: str) -> bool:
    if value in (True, False):
        return bool(value)
    raise InvalidInput(f"{what} must be True or False, not {value!r}")


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "model": service_id,
    "payload": dump_object,
    "run_category": check_name,
    "meta_data": dump_object,
    "priority": check_integer,
    "run_at": _instant,
    "delay": _duration,
    "max_executions": lambda value, what: check_integer(value, what, minimum=0),
    "timeout": check_timeout,
    "deadline": _instant,
    "unique_key": check_name,
    "unique_for": _duration,
    "debounce": _duration,
    "debounce_max": _duration,
    "break_on_child_fail": _flag,
}


def new_task(given: Mapping[str, Any]) -> NewTask:
    try:
        if is_django_task(model := given.get("model")):
            given = django_options(model) | {k: v for k, v in given.items() if v is not None}
        task = {key: _CHECKS[key](value, key) for key, value in given.items() if value is not None}
    except KeyError as error:
        key = str(error.args[0])
        remedy = suggest(key, _CHECKS.keys() - given.keys()) or (
            f"; a service's data goes in the payload, and the options are {', '.join(_CHECKS)}"
        )
        raise InvalidInput(f'unknown option "{key}"{remedy}') from None
    except AttributeError:
        raise InvalidInput(f'a task is a mapping with a "model", not {given!r:.60}') from None
    if "model" not in task:
        raise InvalidInput('a task needs a "model": the id of the service that runs it')
    check_payload(given["model"], given.get("payload"), task.get("payload"))
    if "delay" in task and "run_at" in task:
        raise InvalidInput("give delay or run_at, not both")
    if "unique_for" in task and "unique_key" not in task:
        raise InvalidInput("unique_for needs a unique_key")
    if "debounce" in task or "debounce_max" in task:
        _check_debounce(task)
    return task


def _check_debounce(task: NewTask) -> None:
    if "debounce" not in task:
        raise InvalidInput("debounce_max needs debounce")
    if "unique_key" not in task:
        raise InvalidInput("debounce needs a unique_key, which says which adds belong together")
    for other in "unique_for", "delay", "run_at":
        if other in task:
            raise InvalidInput(f"give debounce or {other}, not both")
