"""Reads task filters from a URL's query."""

from contextlib import suppress
from datetime import datetime
from typing import Any, cast

from flask import request

from queued.domain.selection import Filters
from queued.domain.task import Status
from queued.errors import InvalidInput, suggest

LABELS = {
    "status": "Status",
    "category": "Category",
    "model": "Service",
    "payload": "Payload",
    "error_type": "Error type",
    "error": "Error contains",
    "parent": "Parent id",
    "since": "Since",
}
_IDS = ("parent", "before", "after")


def read_filters(*others: str) -> Filters:
    """Return the request's filters. `others` are the page's own parameters.

    Any other parameter is refused, because a misspelt filter must not select every task.
    """
    known = [*Filters.__annotations__, *others]
    for name in request.args.keys() - known:
        remedy = suggest(name, known) or f"; the filters are {', '.join(LABELS)}"
        raise InvalidInput(f'unknown filter "{name}"{remedy}')
    filters: dict[str, Any] = {
        name: read_id(text) if name in _IDS else text
        for name in Filters.__annotations__
        if (text := request.args.get(name))
    }
    if "unchanged_since" in filters:
        # Our own forms give an instant on the database's clock, which may be ahead of this one.
        with suppress(ValueError):
            filters["unchanged_since"] = datetime.fromisoformat(filters["unchanged_since"])
    if "payload" in filters:
        filters["payload"] = list(filter(None, request.args.getlist("payload")))
    given = ",".join(request.args.getlist("status")).split(",")
    if statuses := [Status.parse(name) for name in given if name]:
        filters["status"] = statuses
    return cast(Filters, filters)


def read_id(text: str) -> int:
    digits = text.strip().removeprefix("#")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 20):
        raise InvalidInput(f'"{text}" is not a task id; give a number such as 42')
    return int(digits)
