"""One log line for each outcome."""

from collections.abc import Iterable
from typing import Any

from queued.model.batch import StatusChange
from queued.model.execution import CLEANUP, RUN, OutcomeKind
from queued.processor.dispatch.messages import CycleResult

_ERROR_LENGTH = 300


def log_answer(log: Any, answer: CycleResult, *, quiet: bool) -> None:
    for head, outcome in () if quiet else answer.finished:
        log.info(
            "task complete",
            id=head.id,
            model=head.model,
            category=head.run_category,
            trial=head.trial,
            duration=round(outcome.duration, 6),
        )
    log_endings(log, answer.endings)
    for name, tick in answer.ticks.items():
        if tick.added:
            log.info("schedule fired", schedule=name, id=tick.added)
        elif tick.skipped_for:
            log.info("schedule skipped", schedule=name, unfinished=tick.skipped_for)


def log_endings(log: Any, endings: Iterable[StatusChange]) -> None:
    for ending in endings:
        outcome = ending.outcome
        details = {
            "id": ending.id,
            "model": ending.model,
            "category": ending.category,
            "trial": ending.trial,
            "duration": round(outcome.duration, 6),
        }
        if ending.phase != RUN:
            details["step"] = ending.phase
        if outcome.error_type:
            details["error_type"] = outcome.error_type
            details["error"] = (outcome.error or "").partition("\n")[0][:_ERROR_LENGTH]
        if ending.retry_in is not None:
            details["retry_in"] = round(ending.retry_in, 3)
        elif ending.status == "Error" and ending.phase != CLEANUP:
            details["final"] = True
        event, is_trouble = _event(ending)
        (log.warning if is_trouble else log.info)(event, **details)


def _event(ending: StatusChange) -> tuple[str, bool]:
    kind = ending.outcome.kind
    if ending.phase == CLEANUP:
        return ("cleanup done", False) if kind == OutcomeKind.RETURNED else ("cleanup failed", True)
    if ending.status == "Cancelled":
        return "task cancelled", False
    if kind == OutcomeKind.RETURNED:
        return "task complete" if ending.status == "Complete" else "task executed", False
    if kind == OutcomeKind.INTERRUPTED:
        return "task interrupted", True
    return ("task snoozed", False) if kind == OutcomeKind.SNOOZED else ("task failed", True)
