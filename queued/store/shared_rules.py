"""Stores the processors' rules for clients, which may know neither services nor settings."""

from queued.domain.rules import Rules
from queued.store import key_values
from queued.store.session import Session

_KEY = "rules"


def read(session: Session) -> Rules:
    text = key_values.read(session, _KEY)
    return Rules.from_json(text) if text else Rules()


def write(session: Session, rules: Rules) -> None:
    """Store a processor's rules, and keep what others have stored about services that it lacks."""
    session.backend.lock_name(session, "shared rules")
    key_values.write(session, _KEY, rules.with_services_of(read(session)).to_json())
