"""Tests the `payload` filter, and a `model` with a trailing *."""

import asyncio
import json
import random
import shlex
from decimal import Decimal

import pytest

from queued import AsyncQueue, InvalidInput
from queued.store.queries import scanning

pytestmark = pytest.mark.also_on_mysql

STORED = {
    "number": '{"order":18423}',
    "text": '{"order": "18423", "x": 1}',
    "fraction": '{\r\n\t"order"\n:\t18423.0\n}',
    "escaped": r'{"\u006frder": "1842\u0033"}',
    "with nul": r'{"note": "a\u0000b", "order": 18423}',
    "huge number": '{"n": 1e400, "order": 18423}',
    "longer": '{"order": 184230}',
    "other key": '{"reorder": 18423, "order": 1}',
    "nested": '{"customer": {"id": 7, "order": 18423}, "items": [{"sku": "A_1%"}]}',
    "dotted": '{"customer.id": 7}',
    "php": r'{"path": "a\/b", "caf\u00e9": "\u00c9chec \ud83d\ude00"}',
    "quotes": r"""{"o'k": "it's \"x\" \\ --", "empty": "", "zip": "007"}""",
    "flags": '{"on": true, "gone": null, "tags": [1, true], "price": 1.50}',
    "one": '{"on": 1, "big": 123456789012345678901234567890}',
    "broken": '{"order": 18423',
    "not json": "order:18423,",
    "too deep": '{"order":18423,"a":' + "[" * 100_000,
    "null": None,
}
SEARCHES = [
    ({"order": 18423}, {"number", "fraction", "with nul", "huge number"}),
    ({"order": "18423"}, {"text", "escaped"}),
    ("order=18423", {"number", "fraction", "with nul", "huge number", "text", "escaped"}),
    (' order = "18423" ', {"text", "escaped"}),
    (["order=18423", "x=1"], {"text"}),
    (["order=18423", "order=1"], set()),
    ("Order=18423", set()),
    ("customer.id=7", {"nested", "dotted"}),
    ({"customer": {"id": 7, "order": 18423}}, {"nested"}),
    ("items.0.sku=A_1%", {"nested"}),
    ("items.0.sku=A_%", set()),
    ("path=a/b", {"php"}),
    ("café=Échec 😀", {"php"}),
    ({"note": "a\0b"}, {"with nul"}),
    ("o'k=it's \"x\" \\ --", {"quotes"}),
    ("empty=", {"quotes"}),
    ("zip=007", {"quotes"}),
    ("zip=7", set()),
    ({"on": True}, {"flags"}),
    ({"on": 1}, {"one"}),
    ({"gone": None}, {"flags"}),
    ({"tags": [1, True]}, {"flags"}),
    ({"tags": [1, 1]}, set()),
    ("tags.1=true", {"flags"}),
    ("price=1.5", {"flags"}),
    ("big=123456789012345678901234567890", {"one"}),
    ("big=123456789012345678901234567891", set()),
    ("order=1e999999999999999999999", set()),
    ("order=\udcff", set()),
]


def test_a_value_is_found_however_it_is_spelt_and_bad_rows_are_passed(project, queue):
    queue.count()
    for model, payload in STORED.items():
        project.sql("INSERT INTO queue (model, payload) VALUES (:m, :p)", m=model, p=payload)
    for wanted, expected in SEARCHES:
        assert {task.model for task in queue.list(payload=wanted, brief=True)} == expected, wanted
        assert queue.count(payload=wanted) == len(expected), wanted


def test_the_sql_test_never_hides_a_match(project, queue):
    chance = random.Random(1)
    texts = ["", "7", "a b", "a.b", "x}", 'q"', "é", "a/b", "<", "true", " ", "a,b", "\n"]
    values = [*texts, 0, 7, -7, 70, 7.0, 7.5, 1e16, 1e-7, True, False, None, [], [7]]
    payloads = [{key: chance.choice(values) for key in chance.sample(texts, 3)} for _ in range(150)]
    queue.count()
    for payload in payloads:
        style = {"indent": chance.choice([None, 1, "\t"]), "ensure_ascii": chance.random() < 0.5}
        text = json.dumps(payload, **style)
        project.sql("INSERT INTO queue (model, payload) VALUES ('m', :p)", p=text)
    for key, value in (chance.choice(list(payload.items())) for payload in payloads):
        same = [p for p in payloads if key in p and p[key] == value]
        expected = [p for p in same if isinstance(p[key], bool) == isinstance(value, bool)]
        assert queue.count(payload={key: value}) == len(expected), (key, value)


def test_a_search_goes_on_across_steps_and_gaps_in_both_directions(project, queue, monkeypatch):
    monkeypatch.setattr(scanning, "_IDS_PER_STEP", 7)
    monkeypatch.setattr(scanning, "_ROWS_PER_STEP", 2)
    ids = queue.add_many({"model": "m", "payload": {"n": n % 3}} for n in range(30))
    project.sql(
        """INSERT INTO queue (id, model, payload) VALUES (:id, 'm', '{"n": 0}')""", id=2**50
    )
    wanted = [*ids[::3], 2**50]

    def found(**options):
        return [task.id for task in queue.list(payload={"n": 0}, **options)]

    assert found() == wanted
    assert found(newest_first=True) == wanted[::-1]
    assert found(newest_first=True, limit=3, before=wanted[-1]) == wanted[-2:-5:-1]
    assert found(limit=4, after=wanted[1]) == wanted[2:6]


def test_every_command_that_takes_filters_takes_these(project, queue):
    first, second = (queue.add("shop.label", {"order": n, "to": "a b"}) for n in (1, 2))
    others = [queue.add(model, {"order": 1}) for model in ("shop", "Shop.x", "shopsx")]
    assert [task.id for task in queue.list(model="shop.*")] == [first, second]
    assert queue.count(model="*") == 5
    project.sql("UPDATE queue SET status = 'Error', error_type = 'E'")
    filters = "--payload", "order=1", "--payload", "to=a b"
    assert [task["id"] for task in project.report("list", *filters)] == [first]
    assert [group["count"] for group in project.report("errors", *filters)] == [1]
    offered = project.invoke("errors", *filters).stderr.splitlines()[-1].partition("queue ")[2]
    assert project.report(*shlex.split(offered))["ids"] == [first]
    assert queue.cancel(payload={"order": 1}, status="Error").ids == others
    assert queue.cancel([first, second], payload={"order": 2}).ids == [second]
    assert queue.cancel(payload={"order": 3}).ids == []

    async def count():
        async with AsyncQueue(project.database_url) as client:
            return await client.count(payload={"order": 1}, model="shop*")

    assert asyncio.run(count()) == 3


@pytest.mark.any_database
def test_a_filter_that_says_nothing_is_refused(project, queue):
    queue.add("m", {"price": Decimal("1.10")})
    assert queue.count(payload={"price": Decimal("1.10")}) == 1
    with pytest.raises(InvalidInput, match="say which tasks"):
        queue.cancel(payload={})
    for wrong in "order", "=7", 7, [7]:
        with pytest.raises(InvalidInput, match="write KEY=VALUE"):
            queue.count(payload=wrong)
    assert "write KEY=VALUE" in project.invoke("cancel", "--payload", "", exit_code=2).stderr
