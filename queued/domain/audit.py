"""Describes a change that is to be recorded in the audit trail."""

import contextlib
import getpass
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from queued.errors import InvalidInput
from queued.formatting import counted, first_line, some
from queued.payloads.values import check_name, storable

MAX_REASON_LENGTH = 1000
_SUBJECT_LENGTH = 500


class Author(TypedDict):
    """Holds the keywords that have a method of `Queue` record its change."""

    by: str
    reason: str | None


class Action(NamedTuple):
    """Says who does what, and why."""

    actor: str
    action: str
    subject: str
    reason: str | None
    category: str | None


def action_of(
    by: object, reason: object, action: str, subject: str, category: str | None = None
) -> Action | None:
    """Check a caller's `by` and `reason`. With neither, nothing is to be recorded."""
    if by is None and reason is None:
        return None
    if not isinstance(reason, str | None):
        raise InvalidInput(f"reason must be text, not {reason!r:.60}")
    if reason and len(reason) > MAX_REASON_LENGTH:
        raise InvalidInput(
            f"the reason is longer than {MAX_REASON_LENGTH:,} characters; shorten it"
        )
    actor = local_user() if by is None else check_name(by, "by")
    why = storable(reason.strip()) if reason else None
    return Action(
        actor, action, storable(first_line(subject, _SUBJECT_LENGTH)), why or None, category
    )


def local_user() -> str:
    """Return `user@host` for this process."""
    user = str(os.getuid())
    with contextlib.suppress(KeyError, OSError):  # In a container, the id may have no name.
        user = getpass.getuser()
    return storable(f"{user}@{os.uname().nodename}")


def selection_text(ids: Sequence[int] | None, filters: Mapping[str, Any]) -> str:
    """Say which tasks a caller has chosen: by their ids, or else by the filters."""
    if ids is not None:
        return f"task {ids[0]}" if len(ids) == 1 else f"{counted(len(ids), 'task')}: {some(ids)}"
    given = [
        f"{name}={','.join(map(str, value)) if isinstance(value, list | set | tuple) else value}"
        for name, value in filters.items()
        # The dashboard adds these, so that only the tasks that it has shown are changed.
        if value is not None and name not in ("unchanged_since", "before")
    ]
    return f"tasks with {' '.join(given)}" if given else "all tasks"
