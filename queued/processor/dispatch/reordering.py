"""Follows the categories in which another task may have come first, while very many wait."""

from collections.abc import Collection

from queued.processor.dispatch.messages import CycleRequest
from queued.processor.dispatch.waiters import Waiters
from queued.store.categories import hints, lanes
from queued.store.transaction import Transaction

_DELETE_INTERVAL = 60.0


class Reorderings:
    """Passes on what a cycle has changed to its peers, and learns what others have changed."""

    def __init__(self, waiters: Waiters) -> None:
        self._waiters = waiters
        self._reader = hints.HintReader()
        self._deleted_at = 0.0

    def exchange(
        self, transaction: Transaction, request: CycleRequest, made_ready: Collection[int]
    ) -> None:
        """Have the changed categories read again, here and by peers.

        `made_ready` are the tasks that this cycle has promoted or woken.
        """
        session, waiters = transaction.session, self._waiters
        if not transaction.rules.has_limits:
            return
        if request.woken and waiters.are_many:
            waiters.recheck(self._reader.read(session))
        if request.woken and abs(transaction.now - self._deleted_at) > _DELETE_INTERVAL:
            self._deleted_at = transaction.now
            hints.delete_old(session, transaction.now)
        if not (request.peers or waiters.are_many):
            return
        names = transaction.reordered
        if made_ready:
            names = names | lanes.categories_of_ready(session, made_ready)
        if waiters.are_many:
            waiters.recheck(names)
        if request.peers:
            hints.add(session, transaction.rules, names)
