"""Records since when processors have met models that they do not know.

It is stored so that a restart does not begin `unknown_service_wait` again.
"""

from collections.abc import Collection

from sqlalchemy import Double, bindparam, delete, select

from queued.domain.waiting import UnknownService
from queued.store.expressions import in_list, json_list
from queued.store.session import Session
from queued.store.tables import unknown_services

# This long after its wait has ended, a model is forgotten, so that a later rollout gets its own.
_KEPT_SECONDS = 86400

_u = unknown_services.c
_READ = select(_u.model, _u.met_at).where(in_list(_u.model, "models"))
_FORGET = delete(unknown_services).where(_u.met_at < bindparam("before", type_=Double))


def note(
    session: Session, models: Collection[str], seconds: float, now: float
) -> dict[str, UnknownService]:
    """Record that these models are unknown, unless that is on record, and return their waits."""
    before = now - seconds - _KEPT_SECONDS
    rows = session.rows(_READ, models=json_list(models))
    since = {model: at for model, at in rows if before <= at <= now}
    if new := [(model, now) for model in sorted(models) if model not in since]:
        session.backend.upsert_rows(session, (_u.model, _u.met_at), new, overwrite=True)
        session.run(_FORGET, before=before)
    return {model: UnknownService(since.get(model, now), seconds) for model in models}
