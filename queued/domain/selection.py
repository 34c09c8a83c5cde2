"""Describes which tasks a command applies to."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self, TypedDict, Unpack

from queued.domain.task import Status
from queued.errors import InvalidInput, suggest
from queued.parsing.times import Moment, parse_past
from queued.payloads.keys import Condition, PayloadFilter, parse_filter
from queued.payloads.values import check_name, check_pattern, storable


class Filters(TypedDict, total=False):
    """Lists the keywords of the methods that select tasks, such as `list`. All must match."""

    status: str | Iterable[str] | None
    category: str | None
    model: str | None
    error_type: str | None
    error: str | None
    parent: int | None
    since: Moment | timedelta | None
    unchanged_since: Moment | timedelta | None
    before: int | None
    after: int | None
    payload: PayloadFilter | None


@dataclass(frozen=True)
class Selection:
    """Holds checked ids and filters. A field that is None does not restrict the selection."""

    ids: tuple[int, ...] | None = None
    statuses: tuple[str, ...] | None = None
    category: str | None = None
    model: str | None = None
    error_type: str | None = None
    error: str | None = None
    parent: int | None = None
    since: float | None = None
    unchanged_since: float | None = None
    before: int | None = None
    after: int | None = None
    payload: tuple[Condition, ...] | None = None

    @property
    def is_everything(self) -> bool:
        return all(value is None for value in vars(self).values())

    def required(self, verb: str, *, unless: bool) -> Self:
        """Refuse an empty selection, so that a forgotten argument does not change every task."""
        if self.is_everything and not unless:
            raise InvalidInput(f"say which tasks to {verb}: give ids, a filter, or all=True")
        return self

    @classmethod
    def of(cls, ids: int | Iterable[int] | None = None, **filters: Unpack[Filters]) -> Self:
        known = Filters.__annotations__
        for key in filters.keys() - known.keys():
            remedy = suggest(key, known) or f"; the filters are {', '.join(known)}"
            raise InvalidInput(f'unknown filter "{key}"{remedy}')
        status = filters.get("status")
        error = filters.get("error")
        since = filters.get("since")
        category = filters.get("category")
        statuses = () if status is None else _several(status)
        if error is not None and not (isinstance(error, str) and error):
            raise InvalidInput("error must be text that is not empty")
        return cls(
            ids=None if ids is None else tuple(map(check_id, _several(ids))),
            statuses=tuple(Status.parse(str(name)).value for name in statuses) or None,
            category=None if category is None else check_pattern(category),
            model=_name(filters.get("model"), "model"),
            error_type=_name(filters.get("error_type"), "error_type"),
            error=None if error is None else storable(error),
            parent=_id(filters.get("parent")),
            before=_id(filters.get("before")),
            after=_id(filters.get("after")),
            payload=parse_filter(filters.get("payload")),
            since=None if since is None else parse_past(since, datetime.now(UTC)).timestamp(),
            unchanged_since=_instant(filters.get("unchanged_since")),
        )


def check_id(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value < 2**63:
        raise InvalidInput(f"{value!r} is not a task id; give the number that `add` returned")
    return value


def _several(given: object) -> Iterable[object]:
    return given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]


def _instant(value: Moment | timedelta | None) -> float | None:
    # An instant from the database may be ahead of this machine's clock.
    if isinstance(value, datetime) and value.tzinfo:
        return value.timestamp()
    return None if value is None else parse_past(value, datetime.now(UTC)).timestamp()


def _id(value: int | None) -> int | None:
    return None if value is None else check_id(value)


def _name(value: str | None, what: str) -> str | None:
    return None if value is None else check_name(value, what)
