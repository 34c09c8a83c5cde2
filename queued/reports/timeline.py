"""Puts a task's checkpoints, sleeps and waits into words, for `queue show` and the dashboard."""

from queued.domain.checkpoints import SLEEP
from queued.formatting import first_line, short_duration, utc
from queued.payloads.exact_numbers import dumps
from queued.reports.types import Checkpoint


def took(checkpoint: Checkpoint) -> str:
    """Say how long it lasted, or nothing if it is under way."""
    if checkpoint.finished is None:
        return ""
    return short_duration((checkpoint.finished - checkpoint.started).total_seconds())


def outcome(checkpoint: Checkpoint, task_is_final: bool) -> str:
    """Say how it has ended, or until when it lasts."""
    if checkpoint.finished is None:
        if task_is_final:
            return "not finished"
        state = "asleep" if checkpoint.kind == SLEEP else "waiting"
        return f"{state} until {utc(checkpoint.until)}" if checkpoint.until else state
    if checkpoint.timed_out:
        return "timed out"
    if checkpoint.value_left_out:
        return "a value too large to show"
    if checkpoint.value is None:
        return "done"
    return first_line(dumps(checkpoint.value, ensure_ascii=False), most=200)
