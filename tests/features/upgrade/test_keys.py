"""The unique keys that 0.2.0 has stored."""

import pytest

pytestmark = pytest.mark.also_on_mysql

STORE_KEYS = """
    import json
    from queued import Queue

    queue = Queue.from_config()
    ids = {
        "held": queue.add("echo", unique_key="held", delay="1h"),
        "ended": queue.add("echo", unique_key="ended", unique_for="1h"),
        "gone": queue.add("echo", unique_key="gone", unique_for="1h"),
        "free": queue.add("echo", unique_key="free"),
        "debounced": queue.add("echo", {"n": 1}, unique_key="debounced", debounce="1h"),
    }
    queue.cancel([ids["ended"], ids["free"]])
    print(json.dumps(ids))
"""


def test_each_key_goes_to_its_tasks_model_or_else_holds_for_all(project, last_release):
    ids = last_release.python(STORE_KEYS)
    project.sql("DELETE FROM queue WHERE unique_key = 'gone'")
    project.sql("INSERT INTO queue (model, unique_key) VALUES ('echo', 'inserted')")
    ((ids["inserted"],),) = project.sql("SELECT max(id) FROM queue")
    project.invoke("db", "upgrade")
    queue = project.queue

    def still_held(model):
        return {key for key, holder in ids.items() if queue.add(model, unique_key=key) == holder}

    assert still_held("echo") == ids.keys() - {"free"}
    assert still_held("other") == {"gone"}
    assert queue.add("echo", {"n": 2}, unique_key="debounced", debounce=0) == ids["debounced"]
    project.sql("INSERT INTO queue (model, unique_key) VALUES ('echo', 'gone')")
    project.drain()
    assert queue.get(ids["debounced"]).result == {"n": 2}
    assert project.sql("SELECT id FROM queue WHERE unique_key = 'gone' AND executed") == []

    project.sql("UPDATE queue_keys SET held_until = '2020-01-01 00:00:00'")
    first, second = (queue.add(model, unique_key="gone") for model in ("echo", "other"))
    assert ids["gone"] < first < second
    assert queue.add("echo", unique_key="gone") == first
