"""Plays a daemon's part in firing the schedules of its file, at times that a test chooses."""

from queued.config.settings import ProcessorSettings
from queued.domain.rules import Rules
from queued.processor.scheduler import Scheduler
from queued.processor.settings import Settings
from queued.store.transaction import Transaction


class Peer:
    """Stands for one processor, with the entries of its file."""

    def __init__(self, queue, entries, categories=()):
        self._database = queue._database
        self._settings = Settings(
            "peer", categories, ProcessorSettings(workers=1), Rules(), entries
        )
        self._scheduler = Scheduler()

    def cycle(self, now=None):
        """Fire what is due at `now`, and return the ticks by name."""
        with self._database.transaction() as session:
            transaction = Transaction(session, session.backend, Rules(), now or session.now())
            names = self._scheduler.due(transaction, self._settings, None, set())
            return self._scheduler.fire(transaction, names)
