"""Mistakes in `[rabbitmq]`, and life without it. No broker is needed."""

import subprocess
import sys

import pytest

from queued.config import load_config
from queued.domain.message import new_message
from queued.errors import ConfigError, InvalidInput
from queued.rabbitmq.connection import Broker

URL = 'url = "amqp://127.0.0.1"\n'
ENTRY = 'queue = "orders"\nmodel = "shop.order"\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", ["url in [rabbitmq] is required"]),
        ('url = ""', ["amqp://user:password@host"]),
        ('url = "http://shop:hunter2@127.0.0.1"', ["amqp://user:password@host"]),
        ('url = "amqp://shop:hunter2/x@127.0.0.1"', ["percent-encoded"]),
        ('url = "amqp://shop:12#hunter2@127.0.0.1"', ["percent-encoded"]),
        (URL + 'events = ["task.completed"]', ['did you mean "task.complete"']),
        (URL + f'exchange = "{"é" * 101}"', ["200 bytes"]),
        (URL + "[rabbitmq.consume]\n" + ENTRY, ["[[rabbitmq.consume]]"]),
        (URL + ("[[rabbitmq.consume]]\n" + ENTRY) * 2, ['"orders" is named twice']),
        (URL + "[[rabbitmq.consume]]\n" + ENTRY + "binds = []", ['did you mean "bind"']),
    ],
)
def test_a_mistake_is_named_without_the_password(tmp_path, text, words):
    file = tmp_path / "queued.toml"
    file.write_text(f"[rabbitmq]\n{text}", encoding="utf-8")

    with pytest.raises(ConfigError) as raised:
        load_config(file)

    assert [word for word in words if word not in str(raised.value)] == []
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("amqp://shop:hunter2@127.0.0.1", "amqp://127.0.0.1:5672/"),
        ("amqp://shop:hunter2@127.0.0.1//", "amqp://127.0.0.1:5672/"),
        ("amqp://shop:hunter2@127.0.0.1/%2F?heartbeat=5", "amqp://127.0.0.1:5672/"),
        ("amqps://shop:hunter2@127.0.0.1/shop", "amqps://127.0.0.1:5671/shop"),
    ],
)
def test_the_broker_is_named_without_the_password(url, shown):
    assert str(Broker(url)) == f"the broker {shown}"


def test_an_unknown_option_in_the_url_is_refused():
    with pytest.raises(ConfigError, match="options after the"):
        Broker("amqp://127.0.0.1/?heartbeats=5")


def test_without_the_extra_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pika", None)

    with pytest.raises(ConfigError, match=r"pip install '\.\[rabbitmq\]'"):
        Broker("amqp://127.0.0.1")


@pytest.mark.parametrize(("key", "body"), [("", {}), ("é" * 128, {}), ("a", float("nan"))])
def test_what_the_broker_could_not_take_is_refused_at_once(key, body):
    with pytest.raises(InvalidInput):
        new_message(key, body)


def test_without_the_section_nothing_is_loaded_or_stored(tmp_path):
    script = """
import sys
from queued import Processor, Queue, service
service("nothing")(lambda payload: None)
queue = Queue("sqlite:///queue.db")
queue.add("nothing")
with Processor(queue) as processor:
    processor.execute(processor.get_task())
loaded = [name for name in sys.modules if name.startswith(("pika", "queued.rabbitmq"))]
print(queue.get(1).status, queue.status().unsent_messages, loaded)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )

    assert done.stdout == "Complete 0 []\n", done.stderr
