"""From Python 3.14, an annotation may name what is not defined yet, with no quotes."""

import sys

import pytest

from queued import ConfigError

pytestmark = pytest.mark.any_database

# Older Pythons need this line to accept the same source.
PRELUDE = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"

SERVICES = """
import functools
from dataclasses import dataclass
from typing import TypedDict

from queued import service

def logged(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*args, **kwargs)
    return call

@service("function")
def function(payload: Order) -> ForCheckers:
    return payload.lines[0].count

@service("wrapped")
@logged
def wrapped(payload: Order | None, unused: ForCheckers = None) -> ForCheckers:
    return payload.lines[0].count

@service("typed.dict")
def typed_dict(payload: OrderDict) -> ForCheckers:
    return payload["lines"][0].count

@service("class")
class Class:
    client: ForCheckers

    def __init__(self, client: ForCheckers = None): ...

    def execute(self, payload: Order) -> ForCheckers:
        return payload.lines[0].count

class OrderDict(TypedDict):
    lines: list[Line]

@dataclass
class Order:
    lines: list[Line]

@dataclass
class Line:
    count: int
"""


def test_a_payload_is_validated_by_types_that_are_defined_later(project):
    project.add_services(PRELUDE + SERVICES)
    models = ["function", "wrapped", "typed.dict", "class"]
    ids = [project.queue.add(model, {"lines": [{"count": "7"}]}) for model in models]

    project.drain()

    tasks = [project.queue.get(each) for each in ids]
    assert [task.result for task in tasks] == [7] * len(models), tasks


def test_a_payload_type_that_is_never_defined_is_named(project, load):
    source = "from queued import service\n@service('a')\ndef a(payload: Notice): ..."
    project.add_services(PRELUDE + source)

    with pytest.raises(ConfigError, match=r"Notice.*TYPE_CHECKING"):
        load()
