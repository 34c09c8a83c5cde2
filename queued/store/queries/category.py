"""Reads what has happened in one category, for its page in the dashboard."""

from typing import NamedTuple

from queued.domain.rules import Rules
from queued.domain.selection import Selection
from queued.domain.task import TaskRecord
from queued.parsing.patterns import exactly
from queued.reports.types import AuditEntry, LogLine, WaitingFor
from queued.store import audit
from queued.store.queries import search, wait_reason
from queued.store.session import Session
from queued.store.tasks import logs

_TASKS_SHOWN = 30
_LINES_SHOWN = 3
_ENTRIES_SHOWN = 20
# The later ones mostly wait behind these.
_WAITS_EXPLAINED = 3


class TaskSummary(NamedTuple):
    """Holds a task, why it waits if it is among the first that do, and the end of its log."""

    task: TaskRecord
    waiting_for: WaitingFor | None
    log: list[LogLine]


class CategoryStory(NamedTuple):
    """Holds a page of a category's tasks, and what operators have done. Both are oldest first."""

    tasks: list[TaskSummary]
    has_earlier: bool
    audit: list[AuditEntry]


def read(session: Session, rules: Rules, name: str, before: int | None) -> CategoryStory:
    """Read the category's latest tasks, or those before an id."""
    selection = Selection(category=exactly(name), before=before)
    found = search.tasks(
        session, selection, _TASKS_SHOWN + 1, newest_first=True, columns=search.BRIEF
    )
    tasks = found[:_TASKS_SHOWN][::-1]
    waiting = [task.id for task in tasks if not task.final][:_WAITS_EXPLAINED]
    summaries = [
        TaskSummary(
            task,
            wait_reason.waiting_for(session, rules, task.id) if task.id in waiting else None,
            logs.last_lines(session, task.id, _LINES_SHOWN) if task.last_processed else [],
        )
        for task in tasks
    ]
    entries = audit.of_tasks(session, [task.id for task in tasks], _ENTRIES_SHOWN)
    entries += audit.of_category(session, name, _ENTRIES_SHOWN)
    latest = sorted(set(entries), key=lambda entry: entry.id)[-_ENTRIES_SHOWN:]
    return CategoryStory(summaries, len(found) > len(tasks), latest)
