"""The services that write, fail or run at most once."""

import logging

from sqlalchemy import text

from benchmarks.handler import handle
from queued import Fail, current_task, service

INSERT = text("INSERT INTO ledger (n) VALUES (:n)")


@service("bench.transactional", transactional=True)
def transactional(payload: dict) -> None:
    current_task().connection.execute(INSERT, payload)
    handle(payload["n"])


@service("bench.once", max_executions=1)
def once(payload: dict) -> None:
    handle(payload["n"])


@service("bench.final")
def fails_for_good(payload: dict) -> None:
    handle(payload["n"])
    raise Fail(f"order {payload['n']} has no address")


@service("bench.retried", backoff="1h")
def fails_for_now(payload: dict) -> None:
    handle(payload["n"])
    raise KeyError(payload["n"])


@service("bench.logging")
def logs_three_lines(payload: dict) -> None:
    for step in "fetched", "checked", "sent":
        logging.getLogger("shop").info("%s order %d", step, payload["n"])
    handle(payload["n"])
