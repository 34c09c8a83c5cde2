"""Records since when processors have met models that they do not know.

It is one row of `queue_settings`, so a restart does not begin `unknown_service_wait` again.
"""

import json
from typing import NamedTuple

from queued.store import key_values
from queued.store.session import Session

_MOST_RECORDED = 100
# This long after its wait has ended, a model is forgotten, so that a later rollout gets its own.
_KEPT_SECONDS = 86400

_KEY = "unknown_services"


class Wait(NamedTuple):
    """Says when a processor first met a model that it did not know, and how long tasks wait."""

    since: float
    seconds: float

    def ends_at(self, due: float, trials: int) -> float:
        """Return when a task's wait ends. One that has been tried does not wait anew each time."""
        return (self.since if trials else max(self.since, due)) + self.seconds

    def is_forgotten(self, now: float) -> bool:
        return self.since + self.seconds + _KEPT_SECONDS < now


def read(session: Session) -> dict[str, Wait]:
    stored = json.loads(key_values.read(session, _KEY) or "{}")
    return {model: Wait(*each) for model, each in stored.items()}


def note(session: Session, model: str, seconds: float, now: float) -> Wait:
    """Record that a model is unknown, unless that is on record, and return its wait."""
    waits = {name: each for name, each in read(session).items() if not each.is_forgotten(now)}
    if model not in waits and len(waits) >= _MOST_RECORDED:
        return Wait(0, seconds)
    wait = Wait(waits[model].since if model in waits else now, seconds)
    if wait != waits.get(model):
        key_values.write(session, _KEY, json.dumps(waits | {model: wait}))
    return wait
