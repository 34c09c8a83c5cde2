"""Reads JSON as a type that pydantic knows, and loses no field and no digit."""

import json
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

from pydantic import TypeAdapter, ValidationError

from queued.payloads.aliases import Aliases, nodes
from queued.payloads.exact_numbers import ExactFloat, dumps, read_keeping_spelling

# Finds each JSON number that has a fraction or an exponent, and some text that only looks like one.
_FRACTION = re.compile(r"[:,\[]\s*-?\d+[.eE]")
_LARGEST_EXACT_INTEGER = 2**53
_SWITCH = threading.RLock()


class Misfit(ValueError):
    """Reports JSON that does not fit a type. Each problem names a field, but not its value."""

    def __init__(self, type_name: str, problems: list[str]) -> None:
        self.type_name = type_name
        self.problems = problems


class TypedReader:
    """Makes values of one type from JSON text."""

    def __init__(self, wanted: Any) -> None:
        """Raises NameError if the type names an unknown one, or else pydantic's own error."""
        with _accepting_typeddict():
            self._adapter = TypeAdapter(wanted)
            # Newer pydantic puts an unknown name off until first use, and then does not name it.
            if not getattr(self._adapter, "pydantic_complete", True):
                self._adapter.rebuild()
        schema = dict(self._adapter.core_schema)
        self.aliases = Aliases(schema)
        self._name = getattr(wanted, "__name__", None)
        self._has_decimals = any(node["type"] == "decimal" for node in nodes(schema))
        self._is_strict = any(node.get("config", node).get("strict") for node in nodes(schema))

    def read(self, text: str) -> Any:
        """Return the value, or raise Misfit."""
        if self.aliases.need_adapting:
            text = dumps(self.aliases.adapted(json.loads(text, parse_float=read_keeping_spelling)))
        exact = _with_exact_numbers(text, self._has_decimals) if _FRACTION.search(text) else None
        try:
            if exact is None:
                # From JSON, so that a strict model takes a date or a Decimal as its text.
                return self._adapter.validate_json(text)
            # pydantic's JSON parser rounds to a float, but it makes a Decimal from a float's `str`.
            if self._is_strict:
                self._adapter.validate_json(text)
            return self._adapter.validate_python(exact, strict=False)
        except ValidationError as error:
            found = ((".".join(map(str, each["loc"])), each["msg"]) for each in error.errors())
            problems = [f"{where}: {cause}" if where else cause for where, cause in found]
            raise Misfit(self._name or error.title, problems) from None


def _with_exact_numbers(text: str, has_decimals: bool) -> Any:
    """Decode a payload if a float would change a number for a Decimal or an int. Else None."""
    matters = False

    def read_number(written: str) -> float:
        nonlocal matters
        number = read_keeping_spelling(written)
        if isinstance(number, ExactFloat) and abs(number) >= _LARGEST_EXACT_INTEGER:
            if (whole := int(Decimal(written))) == Decimal(written):
                matters = True
                return whole
        elif not has_decimals:
            return float(number)
        matters |= isinstance(number, ExactFloat)
        return number

    decoded = json.loads(text, parse_float=read_number)
    return decoded if matters else None


@contextmanager
def _accepting_typeddict() -> Iterator[None]:
    """Make pydantic accept typing.TypedDict before Python 3.12. It has no public switch for this.

    It refuses because it cannot see the base classes there, but only their settings are lost.
    """
    if sys.version_info >= (3, 12):
        yield
        return
    from pydantic._internal import _generate_schema as schemas

    with _SWITCH:
        before = getattr(schemas, "_SUPPORTS_TYPEDDICT", True)
        schemas._SUPPORTS_TYPEDDICT = True
        try:
            yield
        finally:
            schemas._SUPPORTS_TYPEDDICT = before
