"""Events are stored many to a statement, and each comes back whole and in its place."""

import contextlib
import json

import pytest

from queued.domain.message import ROUTING_KEYS
from queued.store import outbox, schema
from queued.store.database import Database
from queued.store.outbox import Event

pytestmark = pytest.mark.also_on_mysql


def test_events_keep_their_order_and_their_text(database_url):
    odd = "é 😀 \\ \" ' %s :key {"
    events = [
        *(Event(n, "echo", f"c{n % 3}", "Complete", 1, True, None) for n in range(1200, 0, -1)),
        Event(2**53 + 1, odd, odd, "Error", 2, False, odd),
        Event(7, "echo", "c1", "Complete", 1, True, None),
        Event(8, "echo", "c1", "Cancelled", 0, True, "Cancelled"),
    ]

    with contextlib.closing(Database(database_url)) as database:
        schema.ensure_tables(database)
        with database.transaction() as session:
            outbox.add_events(session, iter(events), 0.5)
            stored = outbox.oldest(session, 2000)

    time = "1970-01-01T00:00:00.500+00:00"
    assert [(each.routing_key, each.body) for each in stored] == [
        (ROUTING_KEYS[event.status], json.dumps({**event._asdict(), "time": time}))
        for event in events
    ]
    assert len({bytes.fromhex(each.message_id) for each in stored}) == len(events)
    assert {len(each.message_id) for each in stored} == {32}
