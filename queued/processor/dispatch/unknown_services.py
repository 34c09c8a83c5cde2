"""Leaves the tasks of services that this processor does not know to one that does, for a while."""

from itertools import takewhile
from math import inf

from queued.domain.execution import TaskRow
from queued.processor.dispatch.candidates import Candidates
from queued.processor.dispatch.messages import CycleRequest
from queued.store.categories import unknown_services
from queued.store.categories.unknown_services import Wait
from queued.store.transaction import Transaction


class UnknownServices:
    """Applies `unknown_service_wait`. A waiting task is not changed, so it keeps its place."""

    def __init__(self) -> None:
        # When the first wait ends, on the database's clock.
        self.next_at = inf

    def take_ended_wait(self, now: float) -> bool:
        """Tell whether a wait has ended since the last call, so that a search is due."""
        if self.next_at > now:
            return False
        self.next_at = inf
        return True

    def cut(self, transaction: Transaction, request: CycleRequest, ready: Candidates) -> Candidates:
        """Cut each category's tasks off at the first that must wait."""
        seconds, known = request.settings.processor.unknown_service_wait, request.settings.models
        if not seconds or request.skip_delay:
            return ready
        session, now = transaction.session, transaction.now
        waits: dict[str, Wait] = {}

        def may_start(row: TaskRow) -> bool:
            if row.model in known:
                return True
            if row.model not in waits:
                waits[row.model] = unknown_services.note(session, row.model, seconds, now)
            ends_at = waits[row.model].ends_at(row.due, row.number_of_trials)
            if ends_at > now:
                self.next_at = min(self.next_at, ends_at)
            return ends_at <= now

        return {name: list(takewhile(may_start, rows)) for name, rows in ready.items()}
