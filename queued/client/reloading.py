"""Asks processors to reload, and follows their answers."""

import time
from typing import NamedTuple

from queued.errors import QueuedError, suggest
from queued.reports.types import Reload
from queued.store.database import Database
from queued.store.external.hosted_database import BorrowedDatabase
from queued.store.processors import leases, reloads
from queued.store.processors.leases import ProcessorRow
from queued.store.session import Session

_POLL_SECONDS = 0.2
_IN_APPLICATION = "it runs in an application's own process, so restart that"


class _Request(NamedTuple):
    """Holds a processor as it was registered, and the request that it was sent."""

    processor: ProcessorRow
    number: int


def reload(database: Database, name: str | None, *, wait: float | None) -> list[Reload]:
    """Ask the live processors of that name, or all, and wait so many seconds for their answers."""
    if wait and isinstance(database, BorrowedDatabase) and database.host.in_transaction():
        raise QueuedError(
            "no processor sees the request while this transaction is open; "
            "wait for a reload after the atomic block"
        )
    with database.session() as session:
        now = session.now()
        alive = [each for each in leases.everyone(session) if each.expires > now]
    if not alive:
        raise QueuedError("no processor is running; start `queue processor`")
    if not (chosen := [each for each in alive if name in (None, each.name)]):
        remedy = suggest(name or "", [each.name for each in alive]) or "; see `queue status`"
        raise QueuedError(f'no live processor is named "{name}"{remedy}')
    requests = [_ask(database, each) for each in chosen if each.workers]
    passed = [_report(each, "skipped", _IN_APPLICATION) for each in chosen if not each.workers]
    if wait is None:
        return [_report(each.processor, "asked") for each in requests] + passed
    give_up = time.monotonic() + wait
    while True:
        requests = [_ask_again_if_new(database, each) for each in requests]
        with database.session() as session:
            found = [_progress(session, each) for each in requests]
        is_open = any(each.state in ("asked", "loading") for each in found)
        if not is_open or time.monotonic() >= give_up:
            return found + passed
        time.sleep(_POLL_SECONDS)


def _ask(database: Database, processor: ProcessorRow) -> _Request:
    return database.write(lambda s: _Request(processor, reloads.ask(s, processor.id)))


def _ask_again_if_new(database: Database, request: _Request) -> _Request:
    """Repeat a request if its process has registered again, as it does after a takeover."""
    old = request.processor
    with database.session() as session:
        registered = leases.everyone(session)
    for each in registered:
        if each.id > old.id and (each.name, each.host, each.pid) == (old.name, old.host, old.pid):
            return _ask(database, each)
    return request


def _progress(session: Session, request: _Request) -> Reload:
    processor = request.processor
    current = next((each for each in leases.everyone(session) if each.id == processor.id), None)
    answer = reloads.latest_answer(session, processor.id)
    is_seen = answer.number >= request.number
    if is_seen and answer.state != "loading":
        return _report(processor, answer.state, answer.reason)
    if current is None:
        return _report(processor, "stopped")
    if current.expires <= session.now():
        return _report(processor, "silent", "its lease has run out; restart it")
    return _report(processor, "loading" if is_seen else "asked")


def _report(processor: ProcessorRow, state: str, reason: str | None = None) -> Reload:
    return Reload(processor.name, processor.host, processor.pid, state, reason)
