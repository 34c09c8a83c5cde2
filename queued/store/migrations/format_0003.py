"""Defines migration 0003, which is not released yet. Add each change of the tables to `steps`.

The same steps finish new tables and upgrade those of 0.1.0 and 0.2.0. A step may change any private
column or table, but it must not rewrite the rows of finished tasks, or break a plain INSERT.

- On PostgreSQL and SQLite a step is one transaction. On MySQL each change of a table commits, so
  the step must be repeatable from any point. The helpers in `changes` see to that.
- On PostgreSQL, alter a table instead of replacing it, because that keeps its grants.
- A step is plain SQL, so that `queue db upgrade --sql` can print it.
"""

from queued.store.migrations.changes import unless_column_exists
from queued.store.migrations.steps import Step, Target

VERSION = "0003"
# It names the first step, and the constraint that an older processor violates.
LEASE_GUARD = "queue_older_processors_must_stop"


def steps(target: Target) -> list[Step]:
    """Return the steps in the order in which they run. `queue_version` is set after the last."""
    return [
        _shut_out_older_processors(target),
    ]


def _shut_out_older_processors(target: Target) -> Step:
    """Return the step that fails while an older processor has a lease, and then denies it one.

    An older processor stores no `version`, so the constraint keeps it from registering or renewing.
    One whose lease has run out keeps its row, so that its tasks are taken over by its own rules.
    """
    processors, turns = target.qualified("queue_processors"), target.qualified("queue_turns")
    check = f"{LEASE_GUARD} CHECK (version IS NOT NULL OR expires <= renewed)"
    added = f"version TEXT CONSTRAINT {check}"
    if target.is_mysql:
        added = f"version VARCHAR(32), ADD CONSTRAINT {check}"
    alter = f"ALTER TABLE {processors} ADD COLUMN {added}"
    statements = [
        f"UPDATE {processors} SET expires = renewed WHERE expires <= {target.now}",
        *unless_column_exists(target, "queue_processors", "version", alter),
        # This fences off its dispatch cycles, as a takeover does.
        f"DELETE FROM {turns} WHERE holder IN (SELECT id FROM {processors} WHERE version IS NULL)",
    ]
    return Step(VERSION, LEASE_GUARD, statements)
