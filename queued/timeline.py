"""Puts a task's checkpoints, sleeps and waits into words, for `queue show` and the dashboard."""

import humanize

from queued.formatting import first_line, utc
from queued.model.checkpoints import SLEEP
from queued.model.exact_numbers import dumps
from queued.model.reports import Checkpoint


def took(checkpoint: Checkpoint) -> str:
    if checkpoint.finished is None:
        return ""
    seconds = (checkpoint.finished - checkpoint.started).total_seconds()
    if seconds < 60:
        return humanize.metric(max(seconds, 0.001), "s", precision=2)
    return humanize.naturaldelta(seconds)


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
