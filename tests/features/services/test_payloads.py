"""A payload goes through JSON and comes back as the type that its service asks for."""

from __future__ import annotations

import itertools
import subprocess
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum, StrEnum
from typing import NotRequired, TypedDict
from uuid import UUID

import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr, computed_field

from queued import ConfigError, Fail, InvalidInput, testing
from queued.payloads.values import check_name, dump_object

WHEN = datetime(2026, 1, 31, 22, tzinfo=UTC)
KEY = UUID(int=7)


class Carrier(Enum):
    POST = "post"


class Address(TypedDict):
    city: str
    floor: NotRequired[int]


@dataclass
class Line:
    sku: str
    price: Decimal


@dataclass
class Order:
    number: int
    placed: datetime = WHEN
    key: UUID = KEY
    carrier: Carrier = Carrier.POST
    lines: list[Line] = field(default_factory=list)
    address: Address | None = None


class Refund(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    order_id: int = Field(alias="orderId")
    amount: Decimal
    day: date

    @computed_field
    def cents(self) -> int:
        return int(self.amount * 100)


def received(wanted, payload):
    got = []

    def keep(payload):
        got.append(payload)

    keep.__annotations__["payload"] = wanted
    testing.run(keep, payload)
    return got[0]


@pytest.mark.parametrize(
    ("wanted", "payload"),
    [
        (Order, Order(7, lines=[Line("007", Decimal("0.10"))], address={"city": "Łódź"})),
        (Refund, Refund(orderId=7, amount=Decimal("19.99"), day=date(2026, 1, 31))),
        (Address, {"city": "Lyon", "floor": 2}),
        (dict[str, Decimal], {"total": Decimal("12345678901234567890.01")}),
        (Order | Line, Line("a", Decimal(1))),
    ],
    ids=["dataclass", "strict model", "TypedDict", "typed dict values", "union"],
)
def test_an_object_arrives_as_it_was_added(wanted, payload):
    assert received(wanted, payload) == payload


def test_a_plain_service_gets_the_json_forms():
    payload = {"at": WHEN, "total": Decimal("1.10"), "key": KEY, "by": Carrier.POST, "tags": {1}}

    assert received(dict, payload) == {
        "at": "2026-01-31T22:00:00Z",
        "total": "1.10",
        "key": str(KEY),
        "by": "post",
        "tags": [1],
    }


def test_text_from_a_csv_cell_is_converted_and_other_keys_are_ignored():
    assert received(Order, {"number": "7", "note": "fragile"}) == Order(7)


@pytest.mark.parametrize(
    ("wanted", "payload", "message"),
    [
        (Order, {}, "Order: number: Field required"),
        (Order, {"number": 1, "lines": [{"sku": "a", "price": "hunter2"}]}, r"lines\.0\.price"),
        (Address, {"city": "Lyon", "floor": "hunter2"}, "Address: floor"),
        (Refund, {"orderId": 1, "amount": "1", "day": "hunter2"}, "Refund: day"),
        (Order, {"number": 1, "lines": [{}] * 20}, "and 30 more"),
    ],
)
def test_a_misfit_is_final_and_names_the_field_but_not_its_value(wanted, payload, message):
    with pytest.raises(Fail, match=message) as failure:
        received(wanted, payload)

    assert "hunter2" not in str(failure.value)


def test_a_quoted_annotation_may_name_a_class_within_the_service():
    class Label:
        @dataclass
        class Payload:
            order: int

        def execute(self, payload: Payload):
            return payload.order + 1

    assert testing.run(Label, {"order": "7"}).result == 8


def test_a_type_without_a_json_form_is_not_blamed_on_the_payload():
    with pytest.raises(ConfigError, match="annotate it as dict"):
        received(subprocess.Popen, {})


def test_a_field_whose_type_is_not_imported_is_named():
    parcel = make_dataclass("Parcel", [("weight", "Grams")])

    with pytest.raises(ConfigError, match=r"'Grams' is not defined; import it"):
        received(parcel, {"weight": 1})


class Login(BaseModel):
    password: SecretStr


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ({"order": object()}, "type object has no JSON form; use its id"),
        ({"line": Line("a", object())}, "has no JSON form"),
        (Line("a", float("nan")), "NaN"),
        (Login(password="hunter2"), "secret"),
        ([1], "JSON object"),
        ({"ids": itertools.count()}, "iterator; make it a list"),
    ],
)
def test_what_json_would_not_keep_is_refused(payload, message):
    with pytest.raises(InvalidInput, match=message):
        dump_object(payload, "payload")


def test_a_name_from_an_enum_becomes_its_plain_text():
    for kind in StrEnum("Model", {"LABEL": "a"}), Enum("Model", {"LABEL": "a"}, type=str):
        name = check_name(kind.LABEL, "model")

        assert (name, type(name)) == ("a", str)
