"""Gives our statements the session settings that they need, on a connection that has others."""

import contextlib
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from queued.store.backends.mysql.literals import literal

_NEEDED: dict[str, object] = {
    "sql_select_limit": 2**64 - 1,
    "sql_big_selects": 1,
    "sql_safe_updates": 0,
    "sql_auto_is_null": 0,
    "foreign_key_checks": 1,
    "completion_type": "NO_CHAIN",
}
_OUR_MODE = "STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION"
# These only make the server refuse bad values. Any other mode may change what a statement means.
_HARMLESS_MODES = {
    *("", "STRICT_ALL_TABLES", "STRICT_TRANS_TABLES", "TRADITIONAL", "ERROR_FOR_DIVISION_BY_ZERO"),
    *("NO_ZERO_DATE", "NO_ZERO_IN_DATE", "NO_AUTO_CREATE_USER", "NO_ENGINE_SUBSTITUTION"),
}
_VARIABLES = (*_NEEDED, "sql_mode", "character_set_results")
_READ = f"SELECT VERSION(), DATABASE(), @@max_allowed_packet, @@{', @@'.join(_VARIABLES)} LIMIT 1"
# It has only literals, which no setting changes. So a plain add needs no look at the settings.
_TASK_INSERT = re.compile(
    r"(SET STATEMENT \w+ = \w+ FOR )?INSERT INTO (\S+\.)?queue \([^)]*\) VALUES "
)


class Facts(NamedTuple):
    """Describes a session, with those of its settings that our statements cannot run under."""

    version: str
    database: str | None
    max_allowed_packet: int
    theirs: dict[str, str]
    ours: dict[str, str]


class _Result(NamedTuple):
    """Keeps what a cursor held before its next statement."""

    rowcount: int
    lastrowid: int | None
    rows: list[tuple[Any, ...]]

    def fetchall(self) -> list[tuple[Any, ...]]:
        return self.rows

    def fetchone(self) -> tuple[Any, ...] | None:
        return next(iter(self.rows), None)


class SettingsSwitch:
    """Runs each statement under our settings, and then puts the session's own back.

    A session with the servers' default settings needs no switching.
    """

    def __init__(self, send: Callable[[str], Any]) -> None:
        self._send = send

    def __call__(self, sql: str) -> Any:
        if _TASK_INSERT.match(sql) or not self.facts.ours:
            return self._send(sql)
        self._send(assignments(self.facts.ours))
        try:
            result = _result_of(self._send(sql))
        except BaseException:
            with contextlib.suppress(Exception):  # The connection may be gone.
                self._send(assignments(self.facts.theirs))
            raise
        self._send(assignments(self.facts.theirs))
        return result

    @cached_property
    def facts(self) -> Facts:
        version, database, packet, *values = _result_of(self._send(_READ)).rows[0]
        found = dict(zip(_VARIABLES, values, strict=True))
        ours = {name: value for name, value in _NEEDED.items() if found[name] != value}
        # ONLY_FULL_GROUP_BY is a default of MySQL. MariaDB's is stricter.
        harmless = _HARMLESS_MODES | (set() if "MariaDB" in version else {"ONLY_FULL_GROUP_BY"})
        if not harmless.issuperset(found["sql_mode"].split(",")):
            ours["sql_mode"] = _OUR_MODE
        if found["character_set_results"] != "utf8mb4":
            # The server would send "?" for some characters. The driver leaves bytes alone.
            ours["character_set_results"] = "binary"
        theirs = {name: literal(found[name]) for name in ours}
        return Facts(version, database, packet, theirs, {n: literal(v) for n, v in ours.items()})


def assignments(settings: Mapping[str, object]) -> str:
    """Build the statement that sets these session variables, whose values are SQL."""
    return "SET " + ", ".join(f"SESSION {name} = {value}" for name, value in settings.items())


def _result_of(cursor: Any) -> _Result:
    """Read a driver's cursor or SQLAlchemy's result, and decode any bytes in it."""
    counts = cursor.rowcount, cursor.lastrowid
    rows = cursor.fetchall() if getattr(cursor, "returns_rows", True) else ()
    decoded = [tuple(v.decode() if isinstance(v, bytes) else v for v in row) for row in rows]
    return _Result(*counts, decoded)
