"""Stores which categories and prefixes are paused."""

from collections.abc import Iterable

from sqlalchemy import bindparam, delete, select

from queued.parsing.patterns import after, covers, is_prefix, matches, span
from queued.store.backends.portable import Upsert
from queued.store.expressions import in_list, json_list, unindexed
from queued.store.session import Session
from queued.store.tables import flag, pauses

_PATTERN = pauses.c.pattern
_BY_NAME = select(_PATTERN).where(in_list(_PATTERN, "names"), unindexed(~flag(pauses.c.prefix)))
_LOCK_BY_NAME = _BY_NAME.with_for_update(read=True, skip_locked=True)
_PREFIXES = select(_PATTERN).where(flag(pauses.c.prefix))
_ALL = select(_PATTERN).order_by(_PATTERN)
_LOCK_COVERED = _ALL.where(
    bindparam("low") <= _PATTERN, bindparam("high") > _PATTERN
).with_for_update()
_PAUSE = Upsert(pauses, {"pattern": bindparam("pattern"), "prefix": bindparam("prefix")})
_RESUME = delete(pauses).where(in_list(_PATTERN, "patterns"))


def pause(session: Session, pattern: str) -> bool:
    """Pause a category or a prefix. Returns False if it was paused already."""
    # A name with a doubled star cannot be looked up either, so it is listed with the prefixes.
    return session.backend.upsert(session, _PAUSE, pattern=pattern, prefix=pattern.endswith("*"))


def lift(session: Session, pattern: str) -> list[str]:
    """Delete every pause that the pattern covers, and return them. Unpark their tasks next."""
    low, high = span(pattern) if is_prefix(pattern) else (pattern, after(pattern))
    in_range = session.values(_LOCK_COVERED, low=low, high=high)
    lifted = sorted(each for each in in_range if covers(pattern, each))
    session.run(_RESUME, patterns=json_list(lifted))
    return lifted


def all_patterns(session: Session) -> list[str]:
    return session.values(_ALL)


def prefixes(session: Session) -> list[str]:
    return session.values(_PREFIXES)


def by_name(session: Session, categories: Iterable[str], *, lock: bool = False) -> set[str]:
    """Return those of the categories that are paused by their own name, not by a prefix.

    With `lock`, nobody can lift them until the commit, and one that is being lifted is left out.
    """
    return set(session.values(_LOCK_BY_NAME if lock else _BY_NAME, names=json_list(categories)))


def pattern_over(session: Session, category: str) -> str | None:
    """Return a pattern that pauses the category, if there is one."""
    patterns = [*prefixes(session), *by_name(session, [category])]
    return next((pattern for pattern in patterns if matches(pattern, category)), None)
