"""Removes a processor, even when the database refuses to interrupt some of its tasks."""

from collections.abc import Sequence
from functools import partial

from queued.domain import execution
from queued.domain.batch import StatusChange
from queued.errors import Refused
from queued.reports.types import Problem
from queued.store.backends.base import TransactionOptions
from queued.store.database import DedicatedConnection
from queued.store.processors import leases, orphans
from queued.store.processors.orphans import Orphans
from queued.store.tasks import refusals
from queued.store.tasks.refusals import Attempts, RefusedChange


def remove_processor(
    connection: DedicatedConnection,
    options: TransactionOptions,
    processor_id: int,
    why: str,
    *,
    only_if_expired: bool = False,
    sender: str = "",
) -> list[StatusChange] | None:
    """Remove a processor, free its lanes and interrupt its tasks. None if it was left alone."""
    database = connection.database
    try:
        with connection.transaction(options) as session:
            changes = leases.remove(
                session, database.backend, processor_id, why, only_if_expired=only_if_expired
            )
            database.notify(session, sender)
    except Refused:
        with connection.transaction(options) as session:
            rules = leases.unregister(session, processor_id, only_if_expired=only_if_expired)
            if rules is None:
                return None
            left = Orphans(processor_id, why, rules)
            orphans.add(session, left)
        changes, _ = rescue_orphans(connection, options, left)
    return changes


def rescue_orphans(
    connection: DedicatedConnection, options: TransactionOptions, left: Orphans
) -> tuple[list[StatusChange], list[Problem]]:
    """Interrupt or fail the tasks of a removed processor. Return also those that stay stalled."""
    attempts = Attempts(connection, options, left.rules)
    outcome = execution.interrupted(left.why)
    changes: list[StatusChange] = []
    problems = []

    def interrupt(ids: Sequence[int]) -> None:
        changes.extend(attempts.commit(partial(store, ids=ids)))

    store = partial(leases.interrupt, processor=left.processor_id, outcome=outcome)
    claimed = attempts.dry_run(lambda t: leases.claimed_by(t.session, left.processor_id))
    for task_id, error in refusals.isolate(claimed, interrupt):
        store_one = partial(store, ids=[task_id])
        change = RefusedChange(
            task_id, "its interruption", error, left.processor_id, outcome, store_one
        )
        if (failed := refusals.fail(attempts, change)) is None:
            problems.append(refusals.describe_stall(attempts, change))
        changes += failed or []
    with connection.transaction(options) as session:
        stalled = {problem.run_category for problem in problems if problem.run_category}
        if orphans.release(session, left.processor_id, but=stalled) or changes:
            connection.database.notify(session)
    return changes, problems
