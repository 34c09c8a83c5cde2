"""Cancels the duplicates that plain INSERTs have stored, where no trigger can discard them."""

from queued.domain.batch import StatusChange
from queued.store.tasks import lifecycle
from queued.store.tasks.timers import SweepResult
from queued.store.transaction import Transaction


def cancel_duplicates(transaction: Transaction) -> SweepResult:
    """Check the unique keys of some new tasks, which cannot start until then."""
    checked, holders = transaction.backend.check_unique_keys(transaction.session)
    changes: list[StatusChange] = []
    for task in lifecycle.load(transaction, holders) if holders else ():
        if not task.final:
            why = f"its unique_key was held by task {holders[task.id]}"
            changes += lifecycle.cancel(transaction, [task], why)
    return SweepResult(found_any=bool(checked), caught_up=True, changes=changes)
