"""Fetches the requests of `queue reload` from the database, and stores the answers."""

import contextlib
from collections.abc import Callable
from functools import partial

from queued.errors import DatabaseError
from queued.processor.lease.heartbeat import Heartbeat
from queued.store.processors import reloads
from queued.store.processors.reloads import Answer

# It is given the reason if a reload was refused, and None if it has succeeded.
OnEnd = Callable[[str | None], None]


class ReloadRequests:
    """Runs on the heartbeat's thread, and has the main thread do each reload."""

    def __init__(self, heartbeat: Heartbeat, reload: Callable[[OnEnd], None]) -> None:
        self._heartbeat = heartbeat
        self._reload = reload
        # The latest request, as the processor's id and a number, and the answers to it.
        self._request: tuple[int, int] | None = None
        self._answers: list[Answer] = []
        self._stored: Answer | None = None

    def check(self) -> None:
        """Begin a requested reload, and store its state. A later call makes up a failure."""
        if (lease := self._heartbeat.lease) is None:
            return
        connection = self._heartbeat.connection
        with contextlib.suppress(DatabaseError):
            with connection.session() as session:
                number = reloads.latest_request(session, lease.id)
            if number and (lease.id, number) != self._request:
                self._request = lease.id, number
                self._answers = [Answer(number)]
                self._stored = None
                self._reload(partial(_note_end, self._answers))
            if number and (answer := self._answers[-1]) != self._stored:
                with connection.transaction(self._heartbeat.brief_options(lease)) as session:
                    reloads.answer(session, lease.id, answer)
                self._stored = answer


def _note_end(answers: list[Answer], refusal: str | None) -> None:
    answers.append(Answer(answers[0].number, "reloaded" if refusal is None else "refused", refusal))
