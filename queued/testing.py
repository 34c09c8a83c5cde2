"""Runs tasks in an application's tests: `run` needs no database, and `drain` no daemon."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from threading import get_ident
from time import time
from typing import TYPE_CHECKING, Any

import structlog

from queued.domain.batch import ProgressUpdate, TaskUpdate
from queued.domain.checkpoints import (
    CALL,
    CHECKPOINT,
    SIGNAL,
    UNDO,
    Note,
    Record,
    Stopped,
    Suspended,
)
from queued.domain.execution import CHILDREN_HOOK, CLEANUP, RUN, Outcome, Snooze, TaskRow
from queued.domain.new_task import NewTask
from queued.domain.requests import (
    Answer,
    Call,
    CountChildren,
    ReadCheckpoints,
    ReadChildren,
    Request,
    Verdict,
    Wait,
)
from queued.domain.services import is_django_task
from queued.domain.task import PUBLIC_COLUMNS, Status, TaskFailed, TaskRecord
from queued.domain.task_log import Logged
from queued.errors import InvalidInput, QueuedError, suggest
from queued.parsing.times import from_epoch, parse_instant
from queued.payloads.values import dump_json, dump_object, load_json, load_object
from queued.services.checkpoints.results import typed_result
from queued.services.context import ExecutionContext, Members
from queued.services.registry import declared_for, declared_services
from queued.services.runner import Runner
from queued.services.service import Service, describe
from queued.services.task import Task, context_of

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from queued.client.queue import Queue

__all__ = ["Run", "drain", "run"]

_MAX_STARTS = 100
_MAX_SUSPENSIONS = 1000
# A task that keeps coming back may be waiting for one with a longer delay.
_STARTS_BEFORE_SKIPPING_ALL = 10

_INSTANTS = ("run_at", "deadline", "created", "first_processed", "last_processed", "finished")

Row = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """Records what a service did. Values have been through JSON, as stored values have."""

    _result: Any
    # Each has `model`, `payload` and the options that `add_child` was given.
    children: list[dict[str, Any]]
    meta_data: dict[str, Any]
    # One (done, total) for each call of `progress`, one (routing_key, body) for each `publish`.
    progress: list[tuple[float, float | None]]
    messages: list[tuple[str, Any]]
    # The result of each checkpoint whose function was called, by name.
    checkpoints: dict[str, Any] = field(default_factory=dict)
    # By name and in order, each in the form of `children`. That of `call_many` is a list of them.
    calls: dict[str, Any] = field(default_factory=dict)
    undos: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def result(self) -> Any:
        """Return the result. As `Queue.wait` does, raise TaskFailed if it cannot be stored."""
        if isinstance(self._result, TaskFailed):
            raise self._result
        return self._result


def run(
    service: object,
    payload: object = None,
    *,
    step: str = RUN,
    args: Mapping[str, Any] | None = None,
    children: Iterable[Mapping[str, Any]] = (),
    connection: Connection | None = None,
    checkpoints: Mapping[str, Any] | None = None,
    signals: Mapping[str, Any] | None = None,
    calls: Mapping[str, Any] | None = None,
    **columns: Any,
) -> Run:
    """Run one step of a class, instance or function, and raise whatever it raises.

    `args` go to its constructor. `columns` describe its task, and `children` that task's stored
    children. `connection` is for a transactional service. `checkpoints` are results that are
    already recorded, and `signals` have been sent. Sleeps are skipped, and other waits time out.
    `calls` has the result of each call, or an exception for one that fails.

    A service with `chunk` takes a list of payloads. Its result lists each one's, or its exception.
    """
    target = _service(service, step, dict(args or {}))
    stored = [
        _row({"model": "child", "status": "Complete", "executed": True, "id": number, **child})
        for number, child in enumerate(children, start=columns.get("id", 1) + 1)
    ]
    defaults = {
        "model": target.model,
        "status": "Complete" if step == CLEANUP else "Processing",
        "executed": step != RUN,
        "child_failed": any(child["status"] in ("Error", "Cancelled") for child in stored),
    }
    is_chunk = target.takes_chunks and step == RUN
    payloads = payload if is_chunk and isinstance(payload, list) and payload else [payload]
    row, *others = [
        _row({**defaults, **columns, "payload": each, "id": number})
        for number, each in enumerate(payloads, start=columns.get("id", 1))
    ]
    members: Members = [([_task_row(each, step)], [], ()) for each in (row, *others) if is_chunk]
    channel = _Channel(row, [child | {"parent_id": row["id"]} for child in stored])
    channel.recorded = [
        (step, name, 0, *Record(CHECKPOINT, True, text, typed=typed))
        for name, value in (checkpoints or {}).items()
        for text, typed in [_stored(value, f'checkpoint "{name}"')]
    ]
    channel.results = calls or {}
    channel.signals = signals or {}
    context = ExecutionContext(_task_row(row, step), [], channel, members)
    context.connection = connection
    context.caller = get_ident()
    outcome, raised = Runner({context.row.model: target}).run(Task(context))
    if isinstance(raised, Suspended):
        raise QueuedError(f"the service waits for {raised} without a timeout; give that in signals")
    if raised is not None and not (is_chunk and context.chunk.has_returned):
        raise raised
    result = _result(outcome, row)
    if is_chunk:
        ended = zip(outcome.parts or (), [row, *others], strict=True)
        result = [context.chunk.errors.get(n) or _result(*each) for n, each in enumerate(ended)]
    return Run(
        result,
        children=[_as_given(child) for child in context.children],
        meta_data=load_object(context.row.meta_data, "meta_data"),
        progress=channel.progress,
        messages=[(key, load_json(body, "body")) for _, key, body in context.messages],
        checkpoints=channel.checkpoints,
        calls=channel.calls,
        undos=channel.undos,
    )


def drain(queue: Queue, skip_delays: bool = True, raise_errors: bool = True) -> list[TaskRecord]:
    """Run tasks in this process until none can start. Returns them in order of first start.

    `skip_delays` makes delayed, snoozed and retrying tasks due, earliest first. It also skips
    sleeps, and lets waits time out. `raise_errors` raises the first error of a service, once it is
    stored.
    """
    from queued.processor.inline import DrainingProcessor

    starts: Counter[int] = Counter()
    suspensions: Counter[int] = Counter()
    skip_all = False
    with DrainingProcessor(queue) as processor:
        while True:
            if task := processor.get_task():
                chunk = (row.id for rows, _, _ in context_of(task).members for row in rows)
                starts.update(dict.fromkeys(chunk, 0))
                error = processor.executor().execute(task)
                if isinstance(error, Suspended | Stopped):
                    starts[task.id] += 0
                    suspensions[task.id] += 1
                    if suspensions[task.id] > _MAX_SUSPENSIONS:
                        raise _endlessly_suspended(task)
                    continue
                record = queue.get(task.id)
                is_snooze = isinstance(error, Snooze) and task.step != CLEANUP
                if raise_errors and error is not None and not is_snooze:
                    raise error
                starts[task.id] += 1
                skip_all |= starts[task.id] >= _STARTS_BEFORE_SKIPPING_ALL
                if starts[task.id] >= _MAX_STARTS and error is not None and not record.final:
                    raise _endless(record, is_snooze) from error
            elif processor.executor().wait_for_limit():
                continue
            elif skip_delays and processor.executor().skip_delay():
                while skip_all and processor.executor().skip_delay():
                    pass
                skip_all = False
            else:
                return [queue.get(task_id) for task_id in starts]


def _endless(task: TaskRecord, is_snooze: bool) -> QueuedError:
    return QueuedError(
        f'task {task.id} ("{task.model}") still {"snoozes" if is_snooze else "fails"} after '
        f"{_MAX_STARTS} starts; let it finish, or give it a delay and pass skip_delays=False"
    )


def _endlessly_suspended(task: Task) -> QueuedError:
    return QueuedError(
        f'task {task.id} ("{task.model}") still sleeps or waits after {_MAX_SUSPENSIONS} '
        "suspensions; let it finish, or pass skip_delays=False"
    )


class _Channel:
    """Answers a task's requests from the given rows, in place of a database."""

    keeps_logs = False

    def __init__(self, row: Row, children: list[Row]) -> None:
        self.progress: list[tuple[float, float | None]] = []
        self.recorded: list[tuple[Any, ...]] = []
        self.signals: Mapping[str, Any] = {}
        self.results: Mapping[str, Any] = {}
        self.checkpoints: dict[str, Any] = {}
        self.calls: dict[str, Any] = {}
        self.undos: dict[str, dict[str, Any]] = {}
        self._row = row
        self._children = sorted(children, key=lambda child: child["id"])

    def ask(self, request: Request) -> Answer:
        if isinstance(request, Call) and request.name not in self.results:
            return (
                Verdict.UNREADABLE,
                f'the service calls "{request.name}"; give its result in calls',
            )
        return Verdict.GO_ON, self._answer(request)

    def _answer(self, request: Request) -> Any:
        if isinstance(request, ReadChildren):
            later = (child for child in self._children if child["id"] > request.after)
            return [child for child in later if request.status in (None, child["status"])]
        if isinstance(request, CountChildren):
            counts = Counter(child["status"] for child in self._children)
            return {status.value: counts[status] for status in Status}
        if isinstance(request, ReadCheckpoints):
            return self.recorded
        for note in map(Note._make, getattr(request, "notes", ())):
            if note.kind == UNDO and note.value:
                self.undos[note.name] = _as_given(load_json(note.value, "the undo"))
            elif note.value:
                self.checkpoints[note.name] = load_json(note.value, "the result")
        if isinstance(request, Call):
            return self._call(request)
        if isinstance(request, Wait):
            return self._wait(request)
        return self._row

    def _wait(self, request: Wait) -> Record:
        if request.kind == SIGNAL and request.name in self.signals:
            return Record(SIGNAL, True, dump_json(self.signals[request.name], "a signal's value"))
        return Record(request.kind, (request.seconds, request.instant) != (None, None), None)

    def _call(self, request: Call) -> Record:
        given, children = self.results[request.name], list(map(_as_given, request.children))
        self.calls[request.name] = children if request.is_many else children[0]
        results = [
            _outcome(each, child, f'the result of call "{request.name}"')
            for each, child in zip(given if request.is_many else [given], children, strict=False)
        ]
        return Record(CALL, True, str(len(results)), results=results)

    def update(self, update: TaskUpdate) -> None:
        if isinstance(update, ProgressUpdate):
            self.progress.append((update.done, update.total))

    def flush(self) -> None:
        """Do nothing: each update has been noted."""

    def keep(self, logged: Logged) -> None:
        """Do nothing: a test reads the log from its own handlers."""

    def logger(self) -> Any:
        return structlog.get_logger()


def _result(outcome: Outcome | None, row: Row) -> Any:
    if outcome and outcome.error_type:
        ending = {"status": "Complete", "error_type": outcome.error_type, "error": outcome.error}
        return TaskFailed(TaskRecord.from_row(row | ending))
    return outcome and outcome.result and load_json(outcome.result, "the result")


def _stored(value: object, what: str) -> tuple[str, str | None]:
    """Return a given result as JSON and, if it is more than that, with its classes."""
    return dump_json(value, what), typed_result(value)


def _outcome(given: object, child: Mapping[str, Any], what: str) -> object:
    if not isinstance(given, Exception):
        return _stored(given, what)
    failure = {"status": "Error", "error_type": type(given).__name__, "error": str(given)}
    return _row({"model": child["model"], "payload": child["payload"], **failure})


def _service(given: object, step: str, args: dict[str, Any]) -> Service:
    if isinstance(given, str):
        raise InvalidInput(f'run takes the class or function of "{given}", not its id; import it')
    if step not in (RUN, CHILDREN_HOOK, CLEANUP):
        raise InvalidInput(f'step must be "{RUN}", "{CHILDREN_HOOK}" or "{CLEANUP}", not {step!r}')
    if is_django_task(given):
        given = declared_services()[given.module_path].target
    known = declared_for(given) or declared_for(type(given))
    name = describe(given if hasattr(given, "__qualname__") else type(given))
    if step != RUN and not hasattr(given, step):
        raise InvalidInput(f"{name} has no method {step}")
    model, declared = (known.model, known.declared) if known else (name, None)
    return Service(model, given, declared, args, copies_args=False)


def _row(given: Mapping[str, Any]) -> Row:
    """Return all the public columns, in the form in which the store gives them."""
    for name in given.keys() - set(PUBLIC_COLUMNS):
        remedy = suggest(name, PUBLIC_COLUMNS) or f"; the columns are {', '.join(PUBLIC_COLUMNS)}"
        raise InvalidInput(f'unknown column "{name}"{remedy}')
    row: Row = dict.fromkeys(PUBLIC_COLUMNS)
    row |= dict.fromkeys(("created", "first_processed", "last_processed"), time())
    row |= {"id": 1, "run_category": "default", "priority": 0, "number_of_trials": 1}
    for name, value in given.items():
        is_instant = name in _INSTANTS and value is not None
        row[name] = parse_instant(value).timestamp() if is_instant else value
    row["status"] = Status.parse(row["status"]).value
    row["result"] = None if row["result"] is None else dump_json(given["result"], "result")
    return row | {name: dump_object(row[name], name) for name in ("payload", "meta_data")}


def _task_row(row: Row, step: str) -> TaskRow:
    values = {name: row.get(name) for name in TaskRow._fields}
    values |= {"step": None if step == RUN else step, "depth": 0, "size": 0, "due": row["created"]}
    if step != CLEANUP:
        # As a claim that is not Pending: `number_of_trials` already counts this start.
        values |= {"status": "Processing", "executed": step == CHILDREN_HOOK}
    elif not TaskRecord.from_row(row).final:
        raise InvalidInput("cleanup runs for a final task; use status Complete, Error or Cancelled")
    return TaskRow._make(values.values())


def _as_given(child: NewTask) -> dict[str, Any]:
    given = {**child, "payload": load_object(child.get("payload"), "payload")}
    if "meta_data" in child:
        given["meta_data"] = load_object(child["meta_data"], "meta_data")
    return given | {key: from_epoch(child[key]) for key in ("run_at", "deadline") if key in child}
