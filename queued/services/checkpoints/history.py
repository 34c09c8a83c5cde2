"""Holds what a task's earlier runs have recorded, and how far this run has followed them.

Each beginning and each end of a record is an *event*, numbered in the order in which the workflow
saw it. A later run is told of an end only once it has passed all the events before that.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from queued.domain.checkpoints import CHECKPOINT, Key, Note, Record


class History:
    """Numbers a run's events, and keeps its notes until they are stored. Callers hold a lock."""

    def __init__(self, rows: Iterable[Sequence[Any]]) -> None:
        self.records: dict[Key, Record] = {tuple(row[:3]): Record(*row[3:]) for row in rows}
        known = self.records.values()
        self.count = len(known)
        self.bytes = sum(size_of(each.value, each.typed, each.error) for each in known)
        self._last = max((max(each.number, each.ended or 0) for each in known), default=0)
        # A checkpoint has no events if it was inside another's function, which later runs skip.
        begun = (each.number for each in known if each.ended or each.kind != CHECKPOINT)
        self._expected = deque(sorted({*begun, *(each.ended for each in known if each.ended)}))
        self._passed: set[int] = set()
        # The notes that no answer has confirmed, each with whether an effect must wait for it.
        self._unstored: dict[Key, tuple[Note, bool]] = {}

    def new_event(self, *, has_passed: bool = True) -> int:
        self._last += 1
        if not has_passed:
            self._expected.append(self._last)
        return self._last

    def pass_events(self, *numbers: int | None) -> None:
        self._passed.update(filter(None, numbers))
        while self._expected and self._expected[0] in self._passed:
            self._expected.popleft()

    def is_next(self, number: int | None) -> bool:
        """Tell whether all events before this one have passed. None is later than all."""
        return not self._expected or (number is not None and number <= self._expected[0])

    def skip_to(self, number: int | None) -> None:
        """Stop expecting the events before this one, as when a deployment has removed them."""
        while not self.is_next(number):
            self._expected.popleft()
        self.pass_events()

    def add_note(self, note: Note, *, is_urgent: bool) -> None:
        self._unstored[note[:3]] = note, is_urgent

    def has_urgent_note(self, other_than: str | None) -> bool:
        """Tell whether a note must be stored before the record of this name may begin."""
        return any(urgent and note.name != other_than for note, urgent in self._unstored.values())

    def notes(self, only: str | None = None) -> list[Note]:
        """Return the notes to send. Given a name, that leaves out the failures of other names."""
        found = self._unstored.values()
        return [note for note, _ in found if only in (None, note.name) or not note.error]

    def confirm(self, notes: Iterable[Note]) -> None:
        for note in notes:
            if self._unstored.get(note[:3], (None,))[0] is note:
                del self._unstored[note[:3]]

    def withdraw(self, notes: Iterable[Note]) -> list[Note]:
        """Drop those of the notes that have not been stored, and return the others."""
        return [note for note in notes if not self._unstored.pop(note[:3], None)]


def size_of(*texts: str | None) -> int:
    return sum(len(each.encode()) for each in texts if each)
