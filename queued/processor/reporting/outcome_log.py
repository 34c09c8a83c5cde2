"""Writes one log line for each outcome."""

from collections.abc import Iterable, Mapping
from typing import Any

from queued.domain.batch import StatusChange
from queued.domain.checkpoints import SIGNAL
from queued.domain.execution import CLEANUP, RUN, Outcome, OutcomeKind
from queued.parsing.times import MAX_DURATION
from queued.processor.dispatch.cycle import CycleResult

_ERROR_LENGTH = 300


def log_cycle(log: Any, result: CycleResult, *, quiet: bool) -> None:
    for row, outcome in () if quiet else result.applied.completed:
        log.info(
            "task complete",
            id=row.id,
            model=row.model,
            category=row.run_category,
            trial=row.trial,
            duration=round(outcome.duration, 6),
        )
    log_changes(log, result.applied.changes)
    for name, tick in result.applied.ticks.items():
        if tick.added:
            log.info("schedule fired", schedule=name, id=tick.added)
        elif tick.skipped_for:
            log.info("schedule skipped", schedule=name, unfinished=tick.skipped_for)


def log_changes(log: Any, changes: Iterable[StatusChange]) -> None:
    for change in changes:
        outcome = change.outcome
        details = {
            "id": change.id,
            "model": change.model,
            "category": change.category,
            "trial": change.trial,
            "duration": round(outcome.duration, 6),
        }
        if change.phase != RUN:
            details["step"] = change.phase
        if outcome.error_type:
            details["error_type"] = outcome.error_type
            details["error"] = (outcome.error or "").partition("\n")[0][:_ERROR_LENGTH]
        if outcome.kind == OutcomeKind.SUSPENDED:
            details |= _suspension(outcome)
        elif change.retry_in is not None:
            details["retry_in"] = round(change.retry_in, 3)
        event, is_warning = _event(change)
        if change.is_final_error:
            log.error(event, **details, final=True, exception=outcome.error or "")
        else:
            (log.warning if is_warning else log.info)(event, **details)


def _suspension(outcome: Outcome) -> dict[str, Any]:
    """Return what a suspended task waits for, and for how long at most."""
    signals = ", ".join(sorted({name for _, kind, name in outcome.waits if kind == SIGNAL}))
    details: dict[str, Any] = {"signal": signals} if signals else {}
    if outcome.snooze <= MAX_DURATION:
        details["resumes_in"] = round(outcome.snooze, 3)
    return details


def _event(change: StatusChange) -> tuple[str, bool]:
    """Return the name of the log event, and whether it is a warning."""
    kind = change.outcome.kind
    if change.phase == CLEANUP:
        return ("cleanup done", False) if kind == OutcomeKind.RETURNED else ("cleanup failed", True)
    if change.status == "Cancelled":
        return "task cancelled", False
    if kind == OutcomeKind.RETURNED:
        event = "task complete" if change.status == "Complete" else "task executed"
        return event, change.outcome.error_type is not None
    if kind == OutcomeKind.SUSPENDED:
        return "task suspended", False
    if kind == OutcomeKind.INTERRUPTED:
        return "task interrupted", True
    return ("task snoozed", False) if kind == OutcomeKind.SNOOZED else ("task failed", True)


def log_corrections(log: Any, counts: Mapping[str, int]) -> None:
    """Say how many times of each kind have been moved back."""
    reason = "they were stored while the database's clock was fast"
    log.warning("times corrected", **{kind: n for kind, n in counts.items() if n}, reason=reason)
