"""Stores what tells others of a change of status: the broker's events, and `on_failure` tasks."""

from collections.abc import Iterable, Sequence

from queued.domain.batch import StatusChange
from queued.domain.message import ROUTING_KEYS
from queued.domain.new_task import new_task
from queued.store import outbox, shared_rules
from queued.store.tasks import adding, trees
from queued.store.tasks.history import error_of
from queued.store.transaction import Transaction

ON_FAILURE_CATEGORY = "on_failure"


def add_failure_tasks(transaction: Transaction, failures: Sequence[StatusChange]) -> None:
    """Add the `on_failure` task of each. A handler that fails gets none, so there is no loop."""
    if transaction.fallback.skips_failure_tasks:
        return
    rules = transaction.rules
    if not {each.model for each in failures}.issubset(rules.loaded):
        # A deadline or a child can fail a task whose service only another processor has.
        rules = rules.with_services_of(shared_rules.read(transaction.session))
    added = []
    for each in failures:
        handler = rules.policy_in(each.model, each.category).on_failure
        if handler not in (None, each.model) and each.category != ON_FAILURE_CATEGORY:
            about = {"id": each.id, "model": each.model, "run_category": each.category}
            given = {"model": handler, "run_category": ON_FAILURE_CATEGORY}
            report = new_task({**given, "payload": about | error_of(each.outcome)._asdict()})
            meta_data = trees.merged_meta_data(transaction.session, each.id)
            added.append(report | {"meta_data": meta_data} if meta_data else report)
    adding.add_all(transaction.session, added)


def announce(transaction: Transaction, changes: list[StatusChange]) -> list[StatusChange]:
    """Store the broker's events for these changes of status, and return the changes."""
    events = (
        outbox.Event(id_, model, category, status, trial, retry_in is None, outcome.error_type)
        for id_, model, category, trial, _, status, outcome, retry_in in changes
    )
    store_events(transaction, events)
    return changes


def store_events(transaction: Transaction, events: Iterable[outbox.Event]) -> None:
    """Put those of the events in the outbox that `[rabbitmq]` asks for."""
    wanted = transaction.rules.events
    if wanted and not transaction.fallback.skips_events:
        chosen = (event for event in events if ROUTING_KEYS.get(event.status) in wanted)
        outbox.add_events(transaction.session, chosen, transaction.now)
