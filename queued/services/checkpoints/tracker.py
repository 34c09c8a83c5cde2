"""Begins and ends one run's records, so that a later run takes the path that this one has taken.

Each operation is a generator, which yields its requests and is sent their answers. `blocking.py`
runs those on the calling thread, and `aio.py` on an event loop.

How a record has ended is first only a *note*. A failure's note is stored when the service goes on
to another record, since that shows that it was caught.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from threading import Condition
from time import monotonic
from typing import Any, TypeVar

from queued.domain import execution
from queued.domain.checkpoints import (
    CALL,
    CANCELLED,
    CHECKPOINT,
    MAX_RECORDED_BYTES,
    MAX_RECORDS,
    SIGNAL,
    SLEEP,
    UNDO,
    Key,
    Note,
    Record,
    Stopped,
)
from queued.domain.requests import (
    Answer,
    Call,
    CheckpointRequest,
    Forget,
    ReadCheckpoints,
    Save,
    Verdict,
    Wait,
)
from queued.errors import DatabaseError, InvalidInput
from queued.payloads.values import dump_json
from queued.services.checkpoints import results
from queued.services.checkpoints.entries import Entry, mark_followed, seconds_or_instant
from queued.services.checkpoints.guard import RunGuard
from queued.services.checkpoints.history import History, size_of
from queued.services.context import ExecutionContext
from queued.services.payloads import result_reader

T = TypeVar("T")
Operation = Generator[CheckpointRequest, Answer, T]


class Tracker:
    """Holds what a task has recorded, and which names this run has used. Any thread may use it."""

    history: History

    def __init__(self, context: ExecutionContext) -> None:
        self.context = context
        self.guard = RunGuard(context)
        # It protects all that follows and the history, and is notified when an event passes.
        self.changed = Condition()
        # The entries that have raised or were cancelled, in that order.
        self.failures: list[Entry] = []
        self._step = context.row.phase
        self._has_read = False
        self._used: set[str] = set()
        # By kind and name: how many waits have begun, and how many uses have failed.
        self._occurrences: Counter[tuple[str, str]] = Counter()
        self._received: set[str] = set()

    # Beginnings

    def begin_checkpoint(self, name: str, function: Any, caller: object) -> Operation[Entry]:
        """Begin a checkpoint. If the entry has no record, its function is to be called."""
        name = self.guard.check("checkpoint", name, caller)
        if not callable(function):
            self.guard.fail(
                f'checkpoint "{name}" needs a function, not {type(function).__name__}; '
                "pass the function and its arguments without calling it"
            )
        with self._blaming(CHECKPOINT, name):
            read = result_reader(function)
        entry = Entry(self._use(name), CHECKPOINT, caller, partial(results.of_checkpoint, read))
        entry.result_reader = read
        entry.is_nested = self.guard.outer_checkpoint is not None
        yield from self._begin(entry)
        return entry

    def begin_wait(self, kind: str, name: str, limit: object, caller: object) -> Operation[Entry]:
        """Begin a sleep or a wait. `look` then says how it stands."""
        member = "sleep" if kind == SLEEP else "wait_for"
        name = self.guard.check(member, name, caller)
        key = self._use(name) if kind == SLEEP else (self._step, name, self._count(SIGNAL, name))
        entry = Entry(key, kind, caller, partial(results.of_wait, name))
        yield from self._begin(entry)
        if kind == SIGNAL and name in self._received and entry.record is None:
            self.guard.fail(
                f'this task has already received the signal "{name}", which has only one value; '
                f'to collect several, give each a name of its own, such as f"{name}:{{number}}"'
            )
        end: tuple[float | None, float | None] = None, None
        try:
            end = end if limit is None and kind == SIGNAL else seconds_or_instant(limit)
        except InvalidInput as error:
            if entry.record is None:
                self.guard.fail(f'task.{member}("{name}"): {error}')
        entry.request = Wait(self.context.row.id, *key, entry.number, kind, *end, [])
        return entry

    def begin_call(
        self,
        member: str,
        name: str,
        tasks: Iterable[Mapping[str, Any]],
        pick: Callable[[list[Any]], Any],
        caller: object,
    ) -> Operation[Entry]:
        """Begin a call. `pick` makes what the service gets from the list of its outcomes."""
        name = self.guard.check(member, name, caller)
        with self._blaming(CALL, name):
            tasks = list(tasks)
            children = [self.context.new_child(each) for each in tasks]
            readers = results.readers_for(tasks)
        entry = Entry(self._use(name), CALL, caller, lambda r: pick(results.of_call(readers, r)))
        yield from self._begin(entry)
        if children:
            about = self.context.row.id, self._step, name, entry.number
            entry.request = Call(*about, children, member == "call_many", [])
        elif entry.record is None:
            entry.record = Record(CALL, True, None)
        return entry

    def undo(self, name: str, task: Mapping[str, Any], caller: object) -> Operation[None]:
        name = self.guard.check("undo", name, caller)
        with self._blaming(UNDO, name):
            text = dump_json(self.context.new_child(task), "its task")
        entry = Entry(self._use(name), UNDO, caller, lambda record: None)
        yield from self._begin(entry)
        if entry.record is None:
            yield from self._save(Note(*entry.key, UNDO, entry.number, value=text), None)

    def look(self, entry: Entry) -> Operation[None]:
        """Ask how a sleep, a wait or a call stands, which stores it if it is new."""
        assert entry.request
        request = entry.request
        if entry.record and type(request) is Call:
            request = request._replace(children=[])
        entry.record = Record(*(yield from self._ask_with_notes(request, None)))

    def pass_cancel(self, entry: Entry) -> None:
        """Go on with an entry that this run, unlike an earlier one, does not cancel."""
        assert entry.record
        if entry.kind == CHECKPOINT:
            self._count(CHECKPOINT, entry.name)
            self._find(entry)
        else:
            entry.record = entry.record._replace(error=None, is_over=False)

    # Ends

    def save_result(
        self, entry: Entry, value: object, *, is_awaited: bool = True
    ) -> Operation[None]:
        """Commit what a checkpoint's function has returned."""
        read = entry.result_reader
        try:
            text, typed = results.stored_forms(
                value, read, f'the result of checkpoint "{entry.name}"'
            )
        except InvalidInput as error:
            self.guard.fail(str(error))
        with self.changed:
            has_events = is_awaited and not entry.is_nested
            ended = self.history.new_event(has_passed=False) if has_events else None
        entry.record = Record(CHECKPOINT, True, text, None, entry.number, ended, typed)
        key, duration = (self._step, entry.name, 0), monotonic() - entry.began
        note = Note(*key, CHECKPOINT, entry.number, ended, text, typed, None, duration)
        # The cancel that left it unawaited may be the one that ends the trial, so it stays unsent.
        yield from self._save(note, entry.name if is_awaited else "")
        self.history.records[key] = entry.record

    def note_raised(self, entry: Entry, error: BaseException) -> None:
        """Note what a checkpoint's function has raised, which `deliver` raises in turn."""
        entry.raised = error
        entry.record = Record(CHECKPOINT, True, None)

    def note_cancel(self, entry: Entry, error: BaseException) -> None:
        """Note that the service has stopped waiting for an entry."""
        with self.changed:
            stored = self.history.records.get((self._step, entry.name, 0))
            self.history.pass_events(entry.ended, (stored and stored.ended) or None)
            if entry.kind == CHECKPOINT:
                self._use_up(entry)
            entry.raised = error
            entry.is_stopped = bool(self.context.main and self.context.main.cancelling())
            if not entry.was_cancelled and (entry.kind == CHECKPOINT or entry.request):
                seconds = str(monotonic() - entry.began)
                self._note(entry, typed=seconds, error=CANCELLED)
                self.failures.append(entry)

    def deliver(self, entry: Entry) -> Any:
        """Return what an entry that is over gives to the service, or raise it."""
        record, value = entry.record, None
        assert record
        if entry.raised is None:
            try:
                value = entry.read(record)
            except InvalidInput as error:
                self.guard.fail(f'{entry.kind} "{entry.name}": {error}')
            except Exception as error:
                entry.raised = error
            if entry.kind == CHECKPOINT and record.error:
                entry.raised = value
        with self.changed:
            self._note_end(entry, record)
            self.changed.notify_all()
        if entry.raised is not None:
            raise entry.raised
        return value

    def store_notes(self) -> Operation[None]:
        if self.history.notes():
            yield from self._ask_with_notes(Save(self.context.row.id, []), None)

    def forget(self, entries: Iterable[Entry]) -> Operation[None]:
        """Take back the failures that have ended the trial, so that its retry makes those calls."""
        with self.changed:
            notes = [each.note for each in entries if each.note]
            stored = self.history.withdraw(notes) if notes else []
            self.failures = []
        if stored:
            yield Forget(self.context.row.id, list(map(tuple, stored)))

    def _begin(self, entry: Entry) -> Operation[None]:
        """Find an entry's record, and store the notes that the service has acted on."""
        if not self._has_read:
            rows = yield from self._ask(ReadCheckpoints(self.context.row.id))
            with self.changed:
                if not self._has_read:
                    self.history, self._has_read = History(rows), True
        self._find(entry)
        mark_followed(self.failures, entry)
        if self.history.has_urgent_note(entry.name if entry.kind == CHECKPOINT else None):
            yield from self.store_notes()

    def _find(self, entry: Entry) -> None:
        with self.changed:
            history = self.history
            failure = self._step, entry.name, -1 - self._occurrences[CHECKPOINT, entry.name]
            has_failed = entry.kind == CHECKPOINT and failure in history.records
            record = entry.record = history.records.get(failure if has_failed else entry.key)
            entry.number = record.number if record else history.new_event()
            history.count += record is None
            history.pass_events(entry.number)
            self.changed.notify_all()
        if record and record.kind != entry.kind:
            remedy = f"give this {entry.kind} a new name"
            self.guard.fail(f'"{entry.name}" is recorded as a {record.kind}; {remedy}')
        if record is None and history.count > MAX_RECORDS:
            self.guard.fail(
                f"a task can have at most {MAX_RECORDS:,} checkpoints and other records; "
                "divide the work among child tasks"
            )

    def _note_end(self, entry: Entry, record: Record) -> None:
        self.history.pass_events(record.ended)
        has_failed = entry.raised is not None and entry.kind in (CHECKPOINT, CALL)
        if entry.kind == SIGNAL and entry.raised is None:
            self._received.add(entry.name)
        if has_failed:
            self.failures.append(entry)
        if has_failed and entry.kind == CHECKPOINT:
            self._use_up(entry)
        if record.ended or record.error or not (has_failed or entry.request):
            entry.note = Note(*entry.key, entry.kind, entry.number)
        elif entry.raised is not None and entry.kind == CHECKPOINT:
            from queued.payloads.exceptions import dump_exception

            ended = None if entry.is_nested else self.history.new_event()
            self._note(entry, ended=ended, error=dump_exception(entry.raised))
        else:
            self._note(entry, ended=self.history.new_event())

    def _note(self, entry: Entry, **columns: Any) -> None:
        duration = monotonic() - entry.began
        entry.note = note = Note(*entry.key, entry.kind, entry.number, **columns, duration=duration)
        # An end that follows right on its beginning would come at that point in any run.
        is_urgent = entry.raised is not None or note.ended != note.number + 1
        self.history.add_note(note, is_urgent=is_urgent)

    def _use_up(self, entry: Entry) -> None:
        """Give a checkpoint that has no result the key of a failure, and free its name."""
        entry.key = self._step, entry.name, -self._count(CHECKPOINT, entry.name)
        self._used.discard(entry.name)

    def _save(self, note: Note, only: str | None) -> Operation[None]:
        with self.changed:
            self.history.bytes += size_of(note.value, note.typed)
        if self.history.bytes > MAX_RECORDED_BYTES:
            self.guard.fail(
                "the results of a task's checkpoints are together larger than the limit of "
                f"{MAX_RECORDED_BYTES >> 20} MiB; store the data elsewhere and return its name"
            )
        yield from self._ask_with_notes(Save(self.context.row.id, [tuple(note)]), only)

    def _ask_with_notes(self, request: Save | Wait | Call, only: str | None) -> Operation[Any]:
        with self.changed:
            notes = self.history.notes(only)
        value = yield from self._ask(request._replace(notes=[*map(tuple, notes), *request.notes]))
        with self.changed:
            self.history.confirm(notes)
        return value

    def _ask(self, request: CheckpointRequest) -> Operation[Any]:
        self.guard.check_access("checkpoint")
        verdict, value = yield request
        if verdict == Verdict.GO_ON:
            return value
        if verdict == Verdict.UNREADABLE:
            self.guard.fail(value)
        if verdict == Verdict.REFUSED:
            self.guard.end(DatabaseError(f"the checkpoints cannot be read or stored: {value}"))
        if verdict == Verdict.STOP:
            self.guard.end(Stopped(execution.cancelled()))
        self.guard.end(Stopped(execution.interrupted("its trial had lost the task")))

    def _count(self, kind: str, name: str) -> int:
        with self.changed:
            self._occurrences[kind, name] += 1
            return self._occurrences[kind, name]

    def _use(self, name: str) -> Key:
        with self.changed:
            if name not in self._used:
                self._used.add(name)
                return self._step, name, 0
        self.guard.fail(
            f'the name "{name}" is used twice in one run; give each checkpoint, sleep, call and '
            f'undo a name of its own, such as f"{name}:{{item.id}}" in a loop'
        )

    @contextmanager
    def _blaming(self, kind: str, name: str) -> Iterator[None]:
        try:
            yield
        except (InvalidInput, TypeError) as error:
            self.guard.fail(f'{kind} "{name}": {error}')
