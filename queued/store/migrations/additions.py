"""Defines migration 0002, which holds all that has been added since release 661afd3.

That release must keep working on the result, so a step may only add a table, a nullable column or
an index. It must not rewrite `queue`. `changes` spells each of those for every database.
"""

from queued.store.migrations.changes import Kind, create_table
from queued.store.migrations.steps import Step, Target

VERSION = "0002"


def steps(target: Target) -> list[Step]:
    """Return the steps in the order in which they run."""
    return [_create_migrations_table(target), _create_imports_table(target)]


def _create_migrations_table(target: Target) -> Step:
    table = target.qualified("queue_migrations")
    statements = [
        f"CREATE TABLE IF NOT EXISTS {table}"
        " (version TEXT NOT NULL, step TEXT NOT NULL, PRIMARY KEY (version, step))"
    ]
    if target.is_mysql:
        statements = create_table(
            target, "queue_migrations", key=dict.fromkeys(("version", "step"), Kind.NAME)
        )
    if target.is_postgres:
        # Roles that were granted the released tables alone must be able to see what has run.
        statements.append(f"GRANT SELECT ON {table} TO PUBLIC")
    return Step(VERSION, "create queue_migrations", statements)


def _create_imports_table(target: Target) -> Step:
    key = {"old_id": Kind.INTEGER, "source": Kind.NAME}
    statements = create_table(target, "queue_imports", key=key, columns={"task_id": Kind.INTEGER})
    return Step(VERSION, "create queue_imports", statements)
