"""Decides when a processor fires which schedules.

Any processor may fire a stored schedule, and learns of the earliest tick from its cycle's snapshot.
An entry of a file is fired only by the processors whose file has it, since their files may differ.
So each keeps the next ticks of its own entries, and copies an entry in again at each of them.
"""

from collections.abc import Sequence, Set
from math import inf
from typing import NamedTuple

from queued.domain.clock import is_future
from queued.domain.schedule import NewSchedule, Timing
from queued.processor.settings import Settings
from queued.store import schedules
from queued.store.schedules import Tick
from queued.store.transaction import Transaction

# How soon it tries again when others have locked every schedule that is due.
_LOCKED_RETRY = 0.2


class _Entry(NamedTuple):
    """Holds an entry of the file, when it was last copied in, and when that is due again."""

    schedule: NewSchedule
    copied_at: float | None = None
    next_at: float = 0.0


class Scheduler:
    """Finds the schedules that are due, and fires them."""

    def __init__(self) -> None:
        self._settings: Settings | None = None
        self._entries: dict[str, _Entry] = {}
        self._has_retired_removed = False
        self._found_stored = False

    def due(
        self,
        transaction: Transaction,
        settings: Settings,
        next_tick: float | None,
        skipped: Set[str],
    ) -> list[str]:
        """Return the names to pass to `fire`. `next_tick` is the earliest of any stored schedule.

        They are one batch of the stored schedules, and the file's entries that are due or new.
        """
        session, now = transaction.session, transaction.now
        if settings is not self._settings:
            self._adopt(settings)
        if any(is_future(entry.copied_at or 0, now) for entry in self._entries.values()):
            self._entries = {name: _Entry(entry.schedule) for name, entry in self._entries.items()}
        # A Processor in an application has no schedules, whatever the configuration says.
        if settings.is_daemon and not self._has_retired_removed:
            schedules.retire_removed(session, settings.schedules, settings.categories)
            self._has_retired_removed = True
        own = [name for name, entry in self._entries.items() if entry.next_at <= now]
        is_any_due = next_tick is not None and next_tick <= now
        stored = schedules.lock_due(session, now, skipped) if is_any_due else []
        self._found_stored = bool(stored)
        return [name for name in dict.fromkeys([*own, *stored]) if name not in skipped]

    def fire(self, transaction: Transaction, names: Sequence[str]) -> dict[str, Tick]:
        """Fire those of these schedules that are still due. It may be in another transaction."""
        if not names or self._settings is None:
            return {}
        session, now = transaction.session, transaction.now
        own = {name: self._entries[name] for name in sorted(self._entries.keys() & names)}
        for entry in own.values():
            schedules.copy_in(
                session, entry.schedule, self._settings.categories, now, entry.copied_at
            )
        ticks = schedules.fire(session, names, now, own)
        for name, (schedule, _, _) in own.items():
            next_at = Timing(schedule.cron, schedule.timezone).next_tick(now)
            self._entries[name] = _Entry(schedule, now, next_at)
        return ticks

    def next_at(
        self, transaction: Transaction, next_tick: float | None, skipped: Set[str]
    ) -> float:
        """Return when a cycle is next needed, once `fire` has run. It is infinite for never."""
        now = transaction.now
        if next_tick is not None and next_tick <= now:
            next_tick = schedules.earliest_tick(transaction.session, skipped)
        if next_tick is not None and next_tick <= now and not self._found_stored:
            next_tick = now + _LOCKED_RETRY
        own = (entry.next_at for name, entry in self._entries.items() if name not in skipped)
        return min([inf if next_tick is None else next_tick, *own])

    def note_rollback(self) -> None:
        """Copy every entry in again, since what `due` and `fire` did may not have been stored."""
        self._has_retired_removed = False
        self._entries = {name: each._replace(next_at=0.0) for name, each in self._entries.items()}

    def _adopt(self, settings: Settings) -> None:
        """Go by new settings. An entry that they have not changed keeps the tick that it awaits."""
        before = {entry.schedule: entry for entry in self._entries.values()}
        current = (schedules.from_file(name, each) for name, each in settings.schedules.items())
        self._entries = {each.name: before.get(each, _Entry(each)) for each in current}
        self._settings = settings
        self.note_rollback()
