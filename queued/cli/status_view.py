"""Lays out the queue's status for `queue status`."""

from datetime import UTC, datetime

from rich.console import RenderableType

from queued.cli.output import duration
from queued.cli.tables import STATUS_STYLES, Cell, Column, table, text
from queued.errors import DatabaseError
from queued.formatting import counted, relative, some, utc
from queued.reports.types import CategoryStatus, ProcessorStatus, QueueStatus


def describe(status: QueueStatus) -> list[RenderableType]:
    sections = [
        [_categories(status.categories) if status.categories else text("There are no tasks.")],
    ]
    if status.finished_as_of:
        as_of = f"Complete and Cancelled are as of {utc(status.finished_as_of)}"
        sections[0].append(text(f"{as_of}; --exact counts them again.", "dim"))
    if status.processors:
        sections.append([_processors(status.processors)])
    elif not any("No live processor" in note for note in status.notes):
        sections.append([text("No processor is running.")])
    notes = [f"Paused: {some(status.paused)}. `queue resume` lifts that."] if status.paused else []
    if status.unsent_messages:
        notes.append(f"{counted(status.unsent_messages, 'message')} not yet sent to the broker.")
    sections.append([text(note, "yellow") for note in [*notes, *status.notes]])
    return [part for section in sections if section for part in (text(""), *section)][1:]


def describe_now(found: QueueStatus | DatabaseError) -> list[RenderableType]:
    body = describe(found) if isinstance(found, QueueStatus) else [text(found, "red")]
    return [text(utc(datetime.now(UTC)), "dim"), *body]


def _categories(lines: list[CategoryStatus]) -> RenderableType:
    columns: list[Column | str] = [
        "Category",
        *(
            Column(status, is_number=True, is_optional=status in ("Complete", "Cancelled"))
            for status in STATUS_STYLES
        ),
        "Oldest wait",
        Column("State", shrinks=True),
    ]
    rows: list[list[Cell]] = [
        [_name(line), *_counts(line.counts), duration(line.oldest_wait), _state(line)]
        for line in lines
    ]
    if len(lines) > 1:
        totals = {status: sum(line.counts[status] for line in lines) for status in STATUS_STYLES}
        rows.append([text("Total", "bold"), *_counts(totals), "", ""])
    return table(columns, rows)


def _name(line: CategoryStatus) -> str:
    return line.run_category + (f" ({line.categories:,})" if line.categories > 1 else "")


def _counts(counts: dict[str, int]) -> list[Cell]:
    return [
        text(f"{counts[status]:,}", style if counts[status] else "dim")
        for status, style in STATUS_STYLES.items()
    ]


def _state(line: CategoryStatus) -> Cell:
    states = [
        word if count == line.categories else f"{count:,} {word}"
        for word, count in (("held", line.held), ("paused", line.paused))
        if count
    ]
    if wait := line.blocked_by:
        count = f"{line.blocked:,} " if line.categories > 1 else ""
        until = f", until {utc(wait.until)}" if wait.until else ""
        states.append(f"{count}{wait.reason.replace('_', ' ')}{until}")
    if line.opens_at:
        states.append(f"opens in {duration((line.opens_at - datetime.now(UTC)).total_seconds())}")
    return text(", ".join(states), "yellow")


def _processor_state(processor: ProcessorStatus) -> Cell:
    if not processor.alive:
        return text(f"silent since {relative(processor.last_seen)}", "red")
    if processor.problems:
        return text(f"alive, {counted(len(processor.problems), 'problem')}", "red")
    return text("alive", "green")


def _slots(processor: ProcessorStatus) -> str:
    return f"{processor.slots_in_use:,} of {processor.slots:,}" if processor.slots else ""


def _processors(processors: list[ProcessorStatus]) -> RenderableType:
    has_slots = any(each.slots for each in processors)
    columns: list[Column | str] = [
        "Processor",
        "Host",
        Column("Pid", is_number=True),
        Column("Workers", is_number=True),
        *([Column("Slots in use", is_number=True)] if has_slots else []),
        Column("Serves", shrinks=True),
        Column("Started", is_optional=True),
        "State",
    ]
    rows = [
        (
            each.name,
            each.host,
            each.pid,
            each.workers,
            *([_slots(each)] if has_slots else []),
            ", ".join(each.categories) or "all",
            relative(each.started),
            _processor_state(each),
        )
        for each in processors
    ]
    return table(columns, rows)
