"""Adding a task by its service's function or class."""

import asyncio
import functools
import inspect
from dataclasses import dataclass
from typing import Annotated, Generic, TypedDict, TypeVar

import pytest
from pydantic import BaseModel, Field

from queued import AsyncQueue, InvalidInput, Task, service, testing
from queued.domain.new_task import ChildOptions

pytestmark = pytest.mark.any_database
T = TypeVar("T")


@dataclass
class Label:
    order: int


@dataclass
class Urgent(Label):
    pass


class Refund(BaseModel):
    order: int = Field(alias="orderId")


class Box(BaseModel, Generic[T]):
    item: T


class Mail(TypedDict):
    to: str


def label(payload: Label):
    return payload.order


def either(payload: Annotated[Label | Refund | None, "a note"]): ...
def boxed(payload: Box[int]): ...
async def mail(payload: "Mail"): ...
def loose(payload): ...
def tick(): ...
def configured(api_key: str, payload: Label): ...


class Printer:
    def __init__(self, url):
        raise AssertionError("an add must not build the service")

    def execute(self, payload: Label): ...


class Importer:
    def run(self, task): ...


@pytest.fixture(autouse=True)
def services(no_services_yet):
    for target in label, either, boxed, mail, loose, tick, configured, Printer, Importer:
        service(f"shop.{target.__name__}")(target)


def test_a_right_payload_is_stored_under_the_id_of_the_service(queue):
    calls = [
        (label, Label(7), {"order": 7}),
        (label, Urgent(7), {"order": 7}),
        (label, {"order": 7}, {"order": 7}),
        (either, Label(7), {"order": 7}),
        (boxed, Box(item=7), {"item": 7}),
        (mail, {"to": "a"}, {"to": "a"}),
        (loose, Label(7), {"order": 7}),
        (loose, None, {}),
        (tick, None, {}),
        (configured, Label(7), {"order": 7}),
        (Printer, Label(7), {"order": 7}),
        (Importer, {"any": 1}, {"any": 1}),
        (functools.wraps(label)(lambda payload: None), Label(7), {"order": 7}),
    ]
    for target, payload, stored in calls:
        task = queue.get(queue.add(target, payload))
        assert (task.model, task.payload) == (f"shop.{target.__name__}", stored)
    assert queue.get(queue.add(either, Refund(orderId=7))).model == "shop.either"


def test_a_wrong_call_is_refused_and_stores_nothing(queue):
    def twice(): ...

    service("a")(service("b")(twice))
    calls = [
        (label, Refund(orderId=7), 'service "shop.label": payload must be Label, not Refund'),
        (label, Label("seven"), "order: Input should be a valid integer"),
        (label, {"ordr": 7}, "payload does not fit Label: order: Field required"),
        (label, None, "order: Field required"),
        (label, [7], "must be a JSON object"),
        (either, Box(item=7), "must be Label or Refund, not Box"),
        (boxed, Box(item="seven"), "item: Input should be a valid integer"),
        (mail, {"to": 7}, "to: Input should be a valid string"),
        (tick, Label(7), "takes no payload"),
        (Printer, {}, "order: Field required"),
        (type("Child", (Printer,), {}), Label(7), "Child is not decorated with @service"),
        (twice, None, 'has the ids "a" and "b"'),
    ]
    for target, payload, message in calls:
        with pytest.raises(InvalidInput, match=message):
            queue.add(target, payload)
    with pytest.raises(InvalidInput, match=r"index 1: .* Field required"):
        queue.add_many([{"model": tick}, {"model": label}])
    assert queue.count() == 0


def test_the_async_queue_does_the_same(project):
    async def add():
        async with AsyncQueue(project.database_url) as queue:
            with pytest.raises(InvalidInput, match="Field required"):
                await queue.add(label, {})
            return await queue.get(await queue.add(label, Label(7)))

    assert asyncio.run(add()).model == "shop.label"


def test_a_child_is_checked_as_it_is_added():
    def parent(task: Task):
        task.add_child(Printer, task.payload, priority=2)

    [child] = testing.run(parent, Label(7)).children

    assert child == {"model": "shop.Printer", "payload": {"order": 7}, "priority": 2}
    with pytest.raises(InvalidInput, match="Field required"):
        testing.run(parent)


def test_the_overloads_of_add_child_have_all_of_its_keywords():
    parameters = inspect.signature(Task.add_child).parameters.values()

    assert {p.name for p in parameters if p.kind == p.KEYWORD_ONLY} == {
        *ChildOptions.__annotations__
    }


def test_a_schedule_is_checked_as_it_is_stored(queue):
    queue.schedule("right", "0 3 * * *", label, Label(7))
    with pytest.raises(InvalidInput, match="Field required"):
        queue.schedule("wrong", "0 3 * * *", label, {})

    assert [(each.name, each.model) for each in queue.schedules()] == [("right", "shop.label")]
