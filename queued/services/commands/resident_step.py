"""Gives one step of a task to a resident command, and answers its calls until the step ends.

Each call is made on the `Task`, so checkpoints and the like have the same rules in any language.
"""

import contextlib
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from queued.domain.checkpoints import Stopped, Suspended
from queued.domain.execution import CHILDREN_HOOK, CLEANUP
from queued.domain.task import PUBLIC_COLUMNS, TaskFailed, TaskRecord
from queued.errors import InvalidInput
from queued.payloads.exact_numbers import dumps
from queued.payloads.json_forms import json_form
from queued.payloads.values import VERBATIM, Unstorable, dump_json, load_json, load_object
from queued.services.commands import lines
from queued.services.commands.program import describe_task, payload_text
from queued.services.commands.resident_process import Exited, ResidentProcess
from queued.services.commands.streams import CommandStreams
from queued.services.task import Task, context_of, page_of_children

_ENDINGS = (*lines.OUTCOMES, "results", "suspended")
_RECORDS = ("checkpoint", "sleep", "wait_for", "call", "call_many", "undo")
_READS = ("columns", "payload_text", "children")
_CALLS = (*lines.TASK_CALLS, *_RECORDS, *_READS, "checkpoint_end", "hooks", "exiting", *_ENDINGS)
# The others would each cost a query, so a program asks for them.
_KNOWN_COLUMNS = (
    *("id", "model", "run_category", "step", "status", "number_of_trials", "priority"),
    *("max_executions", "timeout", "deadline", "parent_id", "executed"),
)


class Line(NamedTuple):
    """Holds one line from the program."""

    task: Task
    name: str
    value: Any
    # The failure that this line's outcome is, and the one that it has come from, if any.
    rethrows: BaseException | None
    wraps: BaseException | None


class _Unwind(BaseException):
    """Leaves any checkpoints that are under way, without being recorded as their failure."""

    def __init__(self, ending: Line | Exception) -> None:
        self.ending = ending


class ResidentStep:
    """Follows one step. For a chunk, `tasks` are those that the program is given."""

    def __init__(
        self,
        process: ResidentProcess,
        streams: CommandStreams,
        tasks: list[Task],
        on_hooks: Callable[[str, list[str]], None],
    ) -> None:
        # Whether the program has written a valid line, and has said that this step is its last.
        self.has_begun = False
        self.is_last = False
        self._process = process
        self._streams = streams
        self._tasks = {task.id: task for task in tasks}
        self._context = context_of(tasks[0])
        self._on_hooks = on_hooks
        # What the program's calls have raised. It names them by their index.
        self._failures: list[BaseException] = []
        self._suspension: BaseException | None = None

    def run(self) -> Any:
        """Return the step's result, or the exception that ends it.

        It raises Exited if the program does, and InvalidInput for a line that is not valid.
        """
        described = list(map(_describe, self._tasks.values()))
        self._send({"chunk": described} if self._context.members else {"task": described[0]})
        try:
            self._answer_calls()
            raise InvalidInput("checkpoint_end has come outside a checkpoint")
        except _Unwind as unwind:
            line = unwind.ending
        if isinstance(line, Exception):
            raise line
        if line.name == "suspended":
            if self._suspension is None:
                raise InvalidInput("suspended has come, although no call was answered with suspend")
            return self._suspension
        if line.name == "results":
            if not (isinstance(line.value, list) and self._context.members):
                raise InvalidInput("results is for a chunk, and takes a list of outcomes")
            return list(map(_outcome, line.value))
        outcome = lines.outcome(line.name, line.value)
        if isinstance(outcome, Exception) and self._context.checkpoints:
            outcome.__cause__ = line.wraps
            self._context.checkpoints.forget_failures(line.rethrows or outcome)
            outcome.__cause__ = None
        return outcome

    def _answer_calls(self) -> Line:
        """Answer calls until a checkpoint's function ends. The step's own end unwinds."""
        while (line := self._read()).name != "checkpoint_end":
            if line.name in _ENDINGS:
                raise _Unwind(line)
            self._streams.report()
            self._send(self._answer(line))
            self._context.channel.flush()
        return line

    def _read(self) -> Line:
        try:
            given = lines.parse(self._process.receive(self._streams))
            task_id = given.pop("task", None) if isinstance(given, dict) else None
            if type(task_id) is not int or task_id not in self._tasks:
                first = next(iter(self._tasks))
                raise InvalidInput(f'it must name the running task, as in {{"task": {first}, ...}}')
            related = [self._failure(given.pop(key, None)) for key in ("rethrows", "wraps")]
            line = Line(self._tasks[task_id], *lines.call_in(given, _CALLS), *related)
        except (Exited, InvalidInput) as problem:
            raise _Unwind(problem) from None
        self.has_begun = True
        return line

    def _failure(self, number: object) -> BaseException | None:
        if number is None:
            return None
        if type(number) is not int or not 0 <= number < len(self._failures):
            raise InvalidInput("rethrows and wraps take the number of an error of this step")
        return self._failures[number]

    def _answer(self, line: Line) -> dict[str, Any]:
        # Only Python can tell a `finally` block from code that has swallowed the suspension.
        if self._suspension and line.name in _RECORDS:
            return {"suspend": True}
        try:
            return {"value": self._make_call(line.task, line.name, line.value)}
        except (Suspended, Stopped) as suspension:
            self._suspension = suspension
            return {"suspend": True}
        except Exception as error:
            self._failures.append(error)
            return {"error": _describe_error(error) | {"number": len(self._failures) - 1}}

    def _make_call(self, task: Task, name: str, value: Any) -> Any:
        if name in lines.TASK_CALLS:
            return lines.call_task(task, name, value)
        if name == "exiting":
            self.is_last = True
            return None
        if name == "hooks":
            return self._on_hooks(task.model, checked_hooks(value))
        if name == "columns":
            return describe_task(task)
        if name == "payload_text":
            return payload_text(task)
        function = getattr(ResidentStep, f"_{name}")
        return function(self, task, **lines.checked(name, function, value))

    def _checkpoint(self, task: Task, /, name: str) -> Any:
        def function() -> Any:
            self._send({"proceed": True})
            line = self._answer_calls()
            outcome = _outcome(line.value)
            if isinstance(outcome, Exception):
                raise outcome from line.rethrows or line.wraps
            if isinstance(outcome, Unstorable):
                return outcome
            try:
                return load_json(dump_json(outcome, "it"), "it")
            except InvalidInput as error:
                return Unstorable(str(error))

        return task.checkpoint(name, function)

    def _sleep(self, task: Task, /, name: str, duration: Any) -> None:
        task.sleep(name, duration)

    def _wait_for(self, task: Task, /, signal: str, timeout: Any = None) -> Any:
        return task.wait_for(signal, timeout)

    def _call(self, task: Task, /, name: str, child: Any) -> Any:
        return task.call(name, **_checked_child(child))

    def _call_many(
        self, task: Task, /, name: str, children: Any, return_errors: bool = False
    ) -> list[Any]:
        if not isinstance(children, list):
            raise InvalidInput("call_many takes a list of children")
        given = list(map(_checked_child, children))
        return [
            {"error": _describe_error(each)} if isinstance(each, TaskFailed) else {"value": each}
            for each in task.call_many(name, given, return_errors=return_errors)
        ]

    def _undo(self, task: Task, /, name: str, child: Any) -> None:
        task.undo(name, **_checked_child(child))

    def _children(self, task: Task, /, status: str | None = None, after: int = 0) -> list[Any]:
        if type(after) is not int:
            raise InvalidInput("after takes the id of the last child that was read")
        return list(map(_columns, page_of_children(task, status, after)))

    def _send(self, message: dict[str, Any]) -> None:
        self._process.send(dumps(message, default=_json_form))


def checked_hooks(given: object) -> list[str]:
    hooks = CHILDREN_HOOK, CLEANUP
    if not isinstance(given, list) or any(each not in hooks for each in given):
        raise InvalidInput(f'hooks takes a list of "{CHILDREN_HOOK}" and "{CLEANUP}"')
    return [each for each in hooks if each in given]


def _outcome(given: object) -> Any:
    return lines.outcome(*lines.call_in(given, lines.OUTCOMES))


def _checked_child(given: object) -> dict[str, Any]:
    return lines.checked("child", Task.add_child, given)


def _describe(task: Task) -> dict[str, Any]:
    context = context_of(task)
    described = {name: getattr(task, name) for name in _KNOWN_COLUMNS}
    described |= {"payload": {}, "meta_data": {}, "trace": context.trace}
    # Only a cleanup starts with a payload or meta_data that is not a JSON object.
    with contextlib.suppress(InvalidInput):
        described["payload"] = load_object(context.row.payload, "payload", VERBATIM)
    with contextlib.suppress(InvalidInput):
        described["meta_data"] = task.meta_data
    return described


def _describe_error(error: Exception) -> dict[str, Any]:
    data = _columns(error.task) if isinstance(error, TaskFailed) else vars(error).get("data")
    return {"type": type(error).__name__, "message": str(error), "data": data}


def _columns(record: TaskRecord) -> dict[str, Any]:
    return {name: getattr(record, name) for name in PUBLIC_COLUMNS}


def _json_form(value: object) -> Any:
    return value.isoformat() if isinstance(value, datetime) else json_form(value, "result")
