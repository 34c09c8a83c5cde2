"""Input for both type checkers. Each must reject the lines that end in `# wrong`, and no other."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, ParamSpec, TypedDict, TypeVar, assert_type

from queued import AsyncQueue, Queue, Task, current_task, service

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class Label:
    order: int


@dataclass
class Urgent(Label):
    pass


@dataclass
class Refund:
    order: int


class Mail(TypedDict):
    to: str


class Ids(StrEnum):
    LABEL = "label"


def logged(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    return call


@service("label", timeout="30s")
def label(payload: Label) -> str:
    assert_type(current_task(), Task)
    return "sent"


@service("mail")
async def mail(message: Mail) -> None: ...


@logged
@service("either")
def either(payload: Label | Refund, *, api_key: str) -> None: ...


@service("loose")
def loose(payload: dict[str, Any]) -> None: ...


@logged
@service("tick")
def tick() -> None: ...


@service("given the task")
def given_the_task(task: Task) -> None: ...


@service("printer")
class Printer:
    def execute(self, label: Label) -> int:
        return label.order


@service("refunder")
class Refunder:
    def __init__(self, url: str) -> None: ...

    async def execute(self, payload: Refund) -> None: ...


@service("importer")
class Importer:
    def run(self, task: Task) -> bool:
        return True


def decorated_services_keep_their_types() -> None:
    assert_type(label(Label(7)), str)
    assert_type(Printer().execute(Label(7)), int)
    label({"order": 7})  # wrong


def text_ids(queue: Queue, task: Task, name: str, options: dict[str, Any]) -> None:
    assert_type(queue.add("label"), int)
    queue.add(name, {"order": 7}, run_category="a", priority=1, delay="1m", connection=None)
    queue.add(Ids.LABEL, Refund(7), **options)
    queue.add(model="label", payload=None)
    queue.add(**options)
    ids: list[int] = list(map(queue.add, ["a", "b"]))
    later: Callable[[], int] = functools.partial(queue.add, "label", {"ids": ids})
    later()
    task.add_child("label")
    task.add_child(model=name, payload=Label(7), meta_data={"a": 1}, timeout=3)
    queue.add(7)  # wrong
    queue.add("label", priority="high")  # wrong
    task.add_child("label", unique_key="a")  # wrong


def adds(queue: Queue) -> None:
    assert_type(queue.add(label, Label(7), run_category="order:7"), int)
    queue.add(label, payload=Urgent(7))
    queue.add(mail, {"to": "a@example.com"})
    queue.add(either, Refund(7))
    queue.add(loose, {"any": 1})
    queue.add(loose)
    queue.add(tick, delay=1)
    queue.add(given_the_task, {"any": 1})
    queue.add(given_the_task)
    queue.add(Printer, Label(7))
    queue.add(Refunder, Refund(7))
    queue.add(Importer, {"any": 1})
    queue.add(Importer)
    queue.add(label, Refund(7))  # wrong
    queue.add(label, {"order": 7})  # wrong
    queue.add(label, None)  # wrong
    queue.add(label)  # wrong
    queue.add(label, Label(7), prio=1)  # wrong
    queue.add(mail, {"to": 7})  # wrong
    queue.add(mail, {"too": "a@example.com"})  # wrong
    queue.add(either, {"order": 7})  # wrong
    queue.add(tick, Label(7))  # wrong
    queue.add(Printer, Refund(7))  # wrong
    queue.add(Printer)  # only mypy sees this
    queue.add(Refunder, Label(7))  # wrong


def children(task: Task) -> None:
    task.add_child(label, Label(7), priority=1)
    task.add_child(Printer, Label(7))
    task.add_child(tick)
    task.add_child(label, Refund(7))  # wrong
    task.add_child(label)  # wrong


async def async_adds(queue: AsyncQueue) -> None:
    assert_type(await queue.add("label", {"order": 7}), int)
    assert_type(await queue.add(label, Label(7)), int)
    await queue.add(Refunder, Refund(7))
    await queue.add(tick)
    await queue.add(label, Refund(7))  # wrong
    await queue.add(Refunder)  # wrong


async def fetch(order: int) -> Label:
    return Label(order)


async def checkpoints(task: Task) -> None:
    assert_type(task.checkpoint("a", label, Label(7)), str)
    assert_type(await task.aio.checkpoint("b", label, payload=Label(7)), str)
    assert_type(await task.aio.checkpoint("c", fetch, 7), Label)
    task.checkpoint("d", label, 7)  # wrong
    await task.aio.checkpoint("e", fetch, "7")  # wrong


async def schedules(queue: Queue, async_queue: AsyncQueue) -> None:
    queue.schedule("a", "0 3 * * *", "label", {"order": 7}, run_category="a", timezone="UTC")
    queue.schedule("a", "0 3 * * *", label, Label(7), timezone="UTC")
    queue.schedule("a", "0 3 * * *", Printer, Label(7))
    queue.schedule("a", "0 3 * * *", tick)
    await async_queue.schedule("a", "0 3 * * *", label, Label(7), connection=None)
    queue.schedule("a", "0 3 * * *", label, Refund(7))  # wrong
    await async_queue.schedule("a", "0 3 * * *", Printer, Refund(7))  # wrong
