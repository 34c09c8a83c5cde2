"""What a run leaves behind: the journal, the tables read with plain SQL, and the logs."""

import json
import signal
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

RUN, COMPLETED, CLEANUP = "run", "child_tasks_completed", "cleanup"
# The tasks of workflows.py and tenants.py are not planned one by one.
_BESIDE = "model IN ('saga', 'saga.step', 'saga.undo', 'bulk.push', 'bulk.ledger')"
_PLANNED = f"model NOT IN ('debounced', 'tick') AND NOT {_BESIDE}"
_COUNTED_EVENTS = ("took over", "lease lost", "database unavailable")
_COUNTED_EVENTS += ("shared worker retired", "event loop blocked")


class Row(NamedTuple):
    id: int
    model: str
    status: str
    run_category: str
    priority: int
    parent_id: int | None
    executed: bool
    number_of_trials: int
    max_executions: int
    run_at: Any
    result: str | None
    error_type: str | None
    payload: str


class FailedStart(NamedTuple):
    """An entry of a task's history."""

    task_id: int
    step: str
    trial: int
    error_type: str
    error: str = ""

    @property
    def is_shared_crash(self):
        return self.error_type == "Interrupted" and self.error.startswith("its shared worker")


def read_rows(project):
    """The tasks by id, their history, and the ledger."""
    rows = project.sql(f"SELECT {', '.join(Row._fields)} FROM queue WHERE {_PLANNED} ORDER BY id")
    history = project.sql(f"SELECT {', '.join(FailedStart._fields)} FROM queue_trials ORDER BY id")
    ledger = project.sql("SELECT task_id, trial FROM ledger")
    return {row[0]: Row(*row) for row in rows}, [FailedStart(*row) for row in history], ledger


def read_side_rows(project):
    rows = project.sql(f"SELECT {', '.join(Row._fields)} FROM queue WHERE {_BESIDE} ORDER BY id")
    return [Row(*row) for row in rows]


def read_quota_used(project):
    logs = project.sql("SELECT starts FROM queue_limits WHERE name = 'quota'")
    return sum(count for (log,) in logs for _, count in json.loads(log))


@dataclass
class Evidence:
    options: Any
    journal: list[list[Any]]
    rows: dict[int, Row]
    history: list[FailedStart]
    ledger: list[tuple[int, int]]
    faults: Counter = field(default_factory=Counter)
    levels: list[Any] = field(default_factory=list)
    seconds: float = 0.0
    # For each task of a stored schedule: its name, its tick, and whether the task came before that.
    ticks: list[tuple[str, str, int]] = field(default_factory=list)
    # How many starts the limit `quota` has counted.
    quota_used: int = 0
    # The tasks of workflows.py, and the ids that its transactional chunks have written.
    side_rows: list[Row] = field(default_factory=list)
    bulk_ledger: list[int] = field(default_factory=list)
    # The events that reached the broker, if the run has one.
    delivered: list[dict[str, Any]] | None = None
    # Processors that lost outcomes: killed, taken over, or stopped during an outage.
    lost_outcomes: set[int] = field(default_factory=set)
    events: Counter = field(default_factory=Counter)
    process_errors: list[str] = field(default_factory=list)

    def add_processor(self, process, ended_by):
        log, code = process.stderr, process.wait()
        for event in _COUNTED_EVENTS:
            self.events[event] += log.count(f'"{event}"')
        if ended_by == signal.SIGKILL or '"lease lost"' in log or '"outcomes not stored"' in log:
            self.lost_outcomes.add(process.pid)
        expected = {signal.SIGKILL: -signal.SIGKILL, signal.SIGTERM: 0}.get(ended_by)
        if code != expected or "\nTraceback" in log:
            excerpt = log[log.find("\nTraceback") :][:3000] if code == expected else log[-1500:]
            self.process_errors.append(f"processor {process.pid} exited with {code}: {excerpt}")


@dataclass(slots=True)
class Start:
    """One start of a step. `first` and `last` are its lines' positions in the journal."""

    task: "Task"
    step: str
    trial: int
    worker: int
    processor: int
    is_shared: bool
    first: int
    last: int
    ending: str | None = None
    # The error_type that the task's history has for it.
    error_type: str | None = None


@dataclass(slots=True)
class Call:
    """One `add` or `add_many` of a producer. Without `ids`, it raised."""

    plans: list[dict[str, Any]]
    began: int
    returned: float = float("inf")
    ids: list[int] | None = None
    error: str | None = None


@dataclass(slots=True, eq=False)
class Task:
    row: Row
    plan: dict[str, Any]
    call: Call | None = None
    parent: "Task | None" = None
    children: list["Task"] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)
    history: list[FailedStart] = field(default_factory=list)

    def __str__(self):
        row = self.row
        return f"task {row.id} ({row.model} in {row.run_category}, {row.status})"

    def steps(self, step):
        return [start for start in self.starts if start.step == step]


class Timeline:
    """The evidence, joined up by task."""

    def __init__(self, evidence):
        self.evidence = evidence
        self.tasks = {i: Task(row, json.loads(row.payload)) for i, row in evidence.rows.items()}
        self.named = defaultdict(list)
        self.calls = {}
        self.starts = []
        # Ids that ran, and have no row.
        self.vanished = set()
        # What forked children and leftover threads tried: (task id, kind, answer).
        self.strays = []
        # When each start under a rate limit came, by category.
        self.metered = defaultdict(list)
        # By name, what each task with checkpoints did, and its signal: (step, event, value).
        self.process_events = defaultdict(list)
        # By key, its debounced adds and runs: (event, version, task id).
        self.debounced = defaultdict(list)
        # By saga, what its children did: (kind, step). And each chunk's (call, event, members).
        self.saga_events = defaultdict(list)
        self.chunk_events = []
        for task in self.tasks.values():
            self.named[task.plan["name"]].append(task)
            if parent := self.tasks.get(task.row.parent_id):
                task.parent = parent
                parent.children.append(task)
        for failure in evidence.history:
            if task := self.tasks.get(failure.task_id):
                task.history.append(failure)
        self._read_journal()

    def _read_journal(self):
        running = {}
        for position, (event, *fields) in enumerate(self.evidence.journal):
            if event in ("adding", "added", "refused"):
                self._read_call(position, event, *fields)
            elif event == "debounce":
                self.debounced[fields[1]].append((fields[0], *fields[2:]))
            elif event == "process":
                self.process_events[fields[0]].append(tuple(fields[1:]))
            elif event == "saga":
                self.saga_events[fields[0]].append(tuple(fields[1:]))
            elif event == "chunk":
                self.chunk_events.append(fields)
            elif event == "metered":
                self.metered[fields[0]].append(fields[1])
            elif event == "stray":
                self.strays.append(tuple(fields))
            elif (task := self.tasks.get(fields[0])) is None:
                self.vanished.add(fields[0])
            elif event == "start":
                start = Start(task, *fields[1:], position, position)
                recorded = (s for s in task.history if (s.step, s.trial) == tuple(fields[1:3]))
                start.error_type = next((failure.error_type for failure in recorded), None)
                running[tuple(fields[:4])] = start
                task.starts.append(start)
                self.starts.append(start)
            else:
                start = running[tuple(fields)]
                start.last = position
                start.ending = None if event == "beat" else event

    def _read_call(self, position, event, name, detail):
        if event == "adding":
            self.calls[name] = Call(detail, position)
            for plan in detail:
                for task in self.named.get(plan["payload"]["name"], ()):
                    task.call = self.calls[name]
        elif event == "added":
            self.calls[name].returned, self.calls[name].ids = position, detail
        else:
            self.calls[name].error = detail
