"""What a service receives equals what was added, or the add is refused with the cause."""

import json
import pickle
import random
import re
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from functools import cached_property
from threading import Thread
from typing import Annotated, Any, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from django.utils.datastructures import MultiValueDict
from pydantic import AliasChoices, AliasGenerator, AliasPath, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel, to_pascal
from werkzeug.datastructures import MultiDict

from queued import Fail, InvalidInput, current_task, testing
from queued.payloads.values import VERBATIM, dump_json, load_object
from tests.features.services.test_payloads import received


class Colour(StrEnum):
    RED = "red"


class Size(IntEnum):
    LARGE = 3


class Carrier(Enum):
    POST = "post"


def any_instant(r):
    zone = r.choice([UTC, ZoneInfo("Asia/Kathmandu"), ZoneInfo("Europe/Paris")])
    noon = datetime(r.randrange(1880, 2100), r.randint(1, 12), 9, 12, tzinfo=zone)
    return noon + timedelta(microseconds=r.randrange(10**9))


SCALARS = {
    str: lambda r: "".join(r.choices('a"\\\0\n é😀\u2028[1.0', k=r.randrange(6))),
    int: lambda r: r.randint(-(10 ** r.randrange(30)), 10 ** r.randrange(30)),
    float: lambda r: r.uniform(-1, 1) * 10 ** r.randint(-30, 30),
    bool: lambda r: r.random() < 0.5,
    Decimal: lambda r: Decimal(f"{r.randrange(10**30)}e{r.randint(-30, 3)}"),
    UUID: lambda r: UUID(int=r.getrandbits(128)),
    datetime: any_instant,
    date: lambda r: any_instant(r).date(),
    time: lambda r: any_instant(r).time(),
    timedelta: lambda r: timedelta(microseconds=r.randint(-(10**14), 10**14)),
    Colour: lambda r: Colour.RED,
    Size: lambda r: Size.LARGE,
    Carrier: lambda r: Carrier.POST,
}
ALIASES = [
    {},
    {"alias": "orderTotal"},
    {"serialization_alias": "orderTotal"},
    {"validation_alias": "orderTotal"},
    {"validation_alias": "in", "serialization_alias": "out"},
    {"validation_alias": AliasChoices("sum", "amount")},
    {"validation_alias": AliasPath("order", "totals", 1)},
    {"validation_alias": AliasChoices(AliasPath("totals", -1), "sum")},
]
CONFIGS = [
    {},
    {"extra": "forbid"},
    {"strict": True},
    {"populate_by_name": True},
    {"alias_generator": to_camel},
    {"alias_generator": AliasGenerator(validation_alias=to_camel, serialization_alias=to_pascal)},
]


def record_class(r, inner):
    annotated = Annotated[inner, Field(**r.choice(ALIASES))]
    config = ConfigDict(**r.choice(CONFIGS))
    if (kind := r.randrange(3)) == 0:
        return pydantic.create_model("Order", __config__=config, net_total=(annotated, ...))
    if kind == 1:
        return make_dataclass("Order", [("net_total", annotated)])
    plain = type("Order", (), {"__annotations__": {"net_total": annotated}})
    return pydantic.dataclasses.dataclass(plain, config=config)


def instance(kind, value):
    made = kind.model_construct() if issubclass(kind, BaseModel) else object.__new__(kind)
    made.__dict__["net_total"] = value
    getattr(made, "model_fields_set", set()).add("net_total")
    return made


def any_typed(r, depth):
    """Return a type, and a value of it."""
    scalar = r.choice(list(SCALARS))
    if not depth:
        return scalar, SCALARS[scalar](r)
    inner, value = any_typed(r, depth - 1)
    match r.randrange(6):
        case 0:
            return list[inner], [value, value]
        case 1:
            return tuple[inner, scalar], (value, SCALARS[scalar](r))
        case 2:
            return dict[scalar, inner], {SCALARS[scalar](r): value}
        case 3:
            return inner | None, value
    kind = record_class(r, inner)
    return kind, instance(kind, value)


def test_any_value_of_the_allowed_types_arrives_equal():
    for seed in range(300):
        r = random.Random(seed)
        kind, value = any_typed(r, r.randrange(4))

        arrived = received(dict[str, kind], {"it": value})["it"]

        assert dump_json(arrived, "it") == dump_json(value, "it"), seed
        assert arrived == value, seed


@pytest.mark.parametrize("alias", ALIASES, ids=str)
def test_every_alias_survives_in_payloads_results_meta_data_children_and_messages(alias):
    for config in CONFIGS:
        total = (int, Field(0, **alias))
        kind = pydantic.create_model("Order", __config__=ConfigDict(**config), net_total=total)
        order = instance(kind, 12)

        def service(payload, order=order):
            current_task().update_meta("order", order)
            current_task().add_child("child", order, meta_data=order)
            current_task().publish("order.placed", order)
            return order

        run = testing.run(service)
        [child] = run.children
        [(_, body)] = run.messages

        for form in run.result, run.meta_data["order"], child["payload"], child["meta_data"]:
            assert kind.model_validate(form).net_total == 12
        assert body == order.model_dump(by_alias=True)
        assert received(kind, order).net_total == received(kind, body).net_total == 12


def test_a_typed_dict_with_an_alias_is_read_by_name():
    class Order(TypedDict, total=False):
        total: Annotated[int, Field(alias="orderTotal")]

    assert received(Order, Order(total=12)) == {"total": 12}


@pytest.mark.parametrize("strict", [False, True])
def test_a_json_number_reaches_each_type_of_field_exactly(strict):
    class Order(BaseModel):
        model_config = ConfigDict(strict=strict)
        total: Decimal
        parts: list[Decimal | None]
        weight: float
        day: date

    r = random.Random(1)
    for _ in range(50):
        number = f"{r.randrange(10 ** r.randint(1, 25))}.{r.randrange(1000):03}"
        text = f'{{"total":{number},"parts":[{number}],"weight":{number},"day":"2026-01-31"}}'

        order = received(Order, load_object(text, "it", VERBATIM))

        assert (str(order.total), str(order.parts[0])) == (number, number)
        assert (order.weight, order.day) == (float(number), date(2026, 1, 31))


def test_a_whole_number_with_a_point_is_exact_and_strictness_still_applies():
    class Strict(BaseModel):
        total: Decimal
        count: pydantic.StrictInt

    assert received(dict[str, int], VERBATIM.decode('{"n": 12345678901234567.0}')) == {
        "n": 12345678901234567
    }
    with pytest.raises(Fail, match="count"):
        received(Strict, VERBATIM.decode('{"total": 1.10, "count": "7"}'))


def test_a_plain_service_gets_floats_that_keep_the_digits_that_a_float_lacks():
    payload = load_object('{"long": 12345678901234567.89, "short": 1.10, "e": 1e22}', "it")

    assert [type(payload[key]) for key in ("short", "e")] == [float, float]
    assert str(pickle.loads(pickle.dumps(payload["long"]))) == "12345678901234567.89"
    assert dump_json([payload["long"]], "it") == "[12345678901234567.89]"


class Hidden(BaseModel):
    total: int = Field(0, exclude=True)


class Cents(BaseModel):
    total: Annotated[int, pydantic.AfterValidator(lambda euros: euros * 100)]


class Animal(BaseModel):
    name: str = ""


class Dog(Animal):
    tricks: int


class Kennel(BaseModel):
    guest: Animal
    notes: Any = None
    weight: float | None = None


@dataclass
class Stamped:
    stamp: int = field(init=False, default=0)


@dataclass
class Box:
    content: Any
    total: Decimal = Decimal(0)


@dataclass
class Doubled:
    count: int

    def __post_init__(self):
        self.count *= 2


class Cat(BaseModel):
    name: str = ""


class Twins(BaseModel):
    pet: Animal | Cat


def stamped():
    made = Stamped()
    made.stamp = 5
    return made


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (Hidden(total=12), "Hidden.total would arrive changed"),
        (Cents(total=12), "Cents.total would arrive changed"),
        (Kennel(guest=Dog(tricks=2)), "Kennel.guest.tricks"),
        (Kennel(guest=Animal(), weight=float("inf")), "Infinity|Kennel.weight"),
        (stamped(), "Stamped.stamp"),
        (Box({1: "a", "1": "b"}), "Box.content would"),
        (Doubled(1), "Doubled.count would"),
        (Twins(pet=Cat()), "Twins.pet would"),
        ({Enum("Level", "LOW").LOW: 1}, "key of type Level"),
        ({1: "a", "1": "b"}, 'two keys would both become "1"'),
        ({Carrier.POST: 1, "post": 2}, "two keys"),
        ({(1, 2): 3}, "key of type tuple"),
        (Decimal("NaN"), "NaN"),
        (pydantic.SecretStr("hunter2"), "[Ss]ecret"),
        (b"\xff", "utf-8"),
    ],
    ids=range(15),
)
def test_what_would_arrive_changed_is_refused(value, cause):
    with pytest.raises(InvalidInput, match=cause):
        dump_json({"it": value}, "payload")


@dataclass
class Holder:
    value: Any


@dataclass
class UnreadableHolder:
    value: Any
    lock: Thread | None = None


class Login(BaseModel):
    user: str = "ada"
    note: str = Field("", exclude=True)
    _tenant: str = "main"

    @cached_property
    def greeting(self):
        return f"Hello, {self.user}"


def with_attribute(value, name):
    setattr(value, name, "acme")
    return value


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (with_attribute(Holder(1), "tenant"), "Holder.tenant would arrive changed"),
        (with_attribute(Login(), "_tenant"), "Login._tenant would arrive changed"),
        (Holder(Login(note="urgent")), "Login.note would arrive changed"),
        (UnreadableHolder(Login(note="urgent")), "Login.note would arrive changed"),
        (UnreadableHolder({1: "a", "1": "b"}), "two keys"),
        (MultiValueDict({"sku": [1, 2]}), "several values"),
        (MultiDict([("sku", 1), ("sku", 2)]), "several values"),
        (time(9, tzinfo=ZoneInfo("Europe/Oslo")), "only a fixed offset"),
        (re.compile("sku", re.IGNORECASE), "lose its flags"),
    ],
)
def test_what_would_lose_a_part_is_refused(value, cause):
    with pytest.raises(InvalidInput, match=cause):
        dump_json({"it": value}, "payload")


def test_what_the_reader_makes_again_is_no_loss():
    login = Login()
    assert login.greeting

    text = dump_json([Holder(login), MultiDict({"sku": 1})], "payload")

    assert text == '[{"value":{"user":"ada"}},{"sku":1}]'


def test_a_standard_dataclass_may_hold_values_that_still_need_converting():
    total = VERBATIM.decode("12345678901234567.89")

    assert received(Box, Box(1e23, total)) == Box(1e23, Decimal("12345678901234567.89"))
    assert received(Box, Box(None, "1.5")).total == Decimal("1.5")


def test_a_class_with_a_serializer_of_its_own_needs_no_equality():
    class Money:
        def __init__(self, cents):
            self.cents = cents

    read, write = pydantic.PlainValidator(Money), pydantic.PlainSerializer(lambda it: it.cents)
    kind = pydantic.create_model("Order", total=(Annotated[Any, read, write], ...))

    assert received(kind, kind(total=12)).total.cents == 12


def test_an_untyped_field_of_a_model_arrives_in_its_json_form():
    kennel = Kennel(guest=Animal(), notes={1: (date(2026, 1, 31), Animal(name="Rex"))})

    assert received(Kennel, kennel).notes == {"1": ["2026-01-31", {"name": "Rex"}]}


SERVICES = """
    import enum
    from dataclasses import dataclass
    from decimal import Decimal
    from queued import current_task, service

    Colour = enum.StrEnum("Colour", {"RED": "red"})

    @dataclass
    class Order:
        total: Decimal

    @service("total")
    def total(order: Order):
        current_task().update_meta(Colour.RED, 1)
        return order.total
"""


@pytest.mark.every_database
def test_digits_survive_sql_the_command_line_files_commands_and_updates(project):
    project.add_services(SERVICES)
    project.configure(services={"cat": {"command": ["cat"]}})
    number = "12345678901234567.890"
    text = f'{{"total": {number}}}'
    project.invoke("add", "total", text, "--meta", text, "--no-check")
    project.invoke("add", "total", "--file", "-", "--no-check", input=text)
    project.sql("INSERT INTO queue (model, payload) VALUES ('total', :text)", text=text)
    project.invoke("add", "cat", text)

    project.drain()

    tasks = [project.queue.get(task_id) for task_id in (1, 2, 3, 4)]
    assert [task.result for task in tasks[:3]] == [number] * 3
    assert str(tasks[3].result["total"]) == number
    assert json.dumps(list(tasks[0].meta_data)) == '["total", "red"]'
    assert str(tasks[0].meta_data["total"]) == number
    assert number in project.invoke("show", 4, "--json").stdout
    assert number in project.invoke("show", 4).stdout


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"a": 1, "a": 2}', "twice"), ('{"a": 1e400}', "range"), ('{"a": 1e-400}', "range")],
)
def test_the_command_line_refuses_json_that_it_cannot_keep(project, text, cause):
    assert cause in project.invoke("add", "echo", text, "--no-check", exit_code=2).stderr
