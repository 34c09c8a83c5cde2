"""Gives our statements the session settings and locks that they need, on any connection.

These servers have none that last for one transaction only, so this undoes them at its end.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from math import ceil
from typing import Any, NamedTuple

from queued.errors import ConfigError
from queued.store.backends.base import TransactionOptions
from queued.store.backends.mysql import drivers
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

# A service's transaction has this savepoint for as long as nothing has ended the transaction.
SHARED_SAVEPOINT = "queued_shared"
READ_COMMITTED = "read committed"

_OLDEST_VERSIONS = {"MySQL": (8, 0, 17), "MariaDB": (10, 11)}
_LONGEST_TIMEOUT = 24 * 86400
_SILENCE_SECONDS = 5
_USUAL: dict[str, object] = {
    "autocommit": 1,
    "completion_type": 0,
    "sql_safe_updates": 0,
}
_MANY = 2**32 - 1
_SETTINGS: dict[str, dict[str, object]] = {
    # By default, a walk through a tree stops at 1,000 levels, and a list or an EXISTS may scan.
    "MySQL": {"cte_max_recursion_depth": _MANY, "range_optimizer_max_mem_size": 0},
    "MariaDB": {
        "max_recursive_iterations": _MANY,
        "in_predicate_conversion_threshold": 0,
        "optimizer_switch": "'exists_to_in=off'",
    },
}

# mysqlclient says goodbye to the server when a connection is freed, even in a forked child.
_inherited: list[Any] = []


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


class OwnConnection:
    """Wraps a driver's connection, and undoes at a transaction's end what was meant for it only."""

    def __init__(self, raw: Any, driver_error: type[Exception]) -> None:
        self.raw = raw
        self.in_transaction = False
        self.is_shared = False
        self.isolation_level = READ_COMMITTED
        self.product = ""
        self.version = ""
        self._driver_error = driver_error
        self._process = os.getpid()
        self._cursor = drivers.plain_cursor(raw)
        self._settings: Mapping[str, object] = {}
        self._token: str | None = None
        self.switch = SettingsSwitch(self._send)
        # True while a service has the connection, with the settings that the server gave it.
        self._has_their_settings = False
        self._at_end: list[str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.raw, name)

    def __del__(self, current_process: Any = os.getpid) -> None:
        if current_process() != self._process:
            _inherited.append(self.raw)

    def prepare(self) -> None:
        """Check the server's version, and set the session up."""
        drivers.notice_dead_peers(self.raw)
        self.raw.set_character_set("utf8mb4")
        self.raw.autocommit(True)
        self.execute(assignments(_USUAL))
        facts = self.switch.facts
        self.product, self.version = supported_version(facts.version)
        # At REPEATABLE READ, a processor's locks would also block producers.
        self.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        self.execute(assignments(_SETTINGS[self.product] | facts.ours))

    def execute(self, sql: str) -> Any:
        """Run a finished statement, and return the cursor."""
        if sql == "COMMIT":
            self.commit()
        elif sql == "ROLLBACK":
            self.rollback()
        elif self._has_their_settings:
            return self.switch(sql)
        else:
            self._cursor.execute(sql)
            self.in_transaction |= sql == "BEGIN"
        return self._cursor

    def _send(self, sql: str) -> Any:
        self._cursor.execute(sql)
        return self._cursor

    def begin_with(self, options: TransactionOptions) -> None:
        """Begin a transaction. Settings that the last one had too cost no round trip."""
        lasting, temporary = self._settings_for(options)
        if temporary or lasting != self._settings:
            self.execute(assignments(lasting | temporary))
            self._settings = lasting
        if temporary:
            self.at_end(assignments({name: _USUAL.get(name, "DEFAULT") for name in temporary}))
        if options.token != self._token:
            release = [f"RELEASE_LOCK({_token_lock(self._token)})"] if self._token else []
            take = [f"GET_LOCK({_token_lock(options.token)}, 0)"] if options.token else []
            self.execute(f"DO {', '.join(release + take)}")
            self._token = options.token
        # Not the server's default: its REPEATABLE READ prevents no lost update, and locks more.
        self.isolation_level = options.isolation_level or READ_COMMITTED
        if self.isolation_level != READ_COMMITTED:
            self.execute(f"SET TRANSACTION ISOLATION LEVEL {self.isolation_level.upper()}")
        self.execute("BEGIN")
        self.is_shared = options.shared
        if options.shared:
            self.execute(f"SAVEPOINT {SHARED_SAVEPOINT}")
        # A service's SQL is written for the server's sql_mode. A migration has no token.
        if options.shared and options.token is not None and (facts := self.switch.facts).ours:
            self.execute(assignments(facts.theirs))
            self.at_end(assignments(facts.ours))
            self._has_their_settings = True

    def limit_silence(self) -> None:
        """Make the server end this transaction if it falls silent for a few seconds."""
        name = "idle_transaction_timeout" if self.product == "MariaDB" else "wait_timeout"
        self.execute(assignments({name: _SILENCE_SECONDS}))
        self.at_end(assignments({name: "DEFAULT"}))
        self.forget_settings()

    def at_end(self, sql: str) -> None:
        """Run a statement once the transaction has ended."""
        self._at_end.append(sql)

    def forget_settings(self) -> None:
        self._settings = {}

    def commit(self) -> None:
        self._end("COMMIT")

    def rollback(self) -> None:
        self._end("ROLLBACK")

    def close(self) -> None:
        with contextlib.suppress(self._driver_error):  # It is closed already.
            self.raw.close()

    def _end(self, sql: str) -> None:
        self._cursor.execute(sql)
        self.in_transaction = self._has_their_settings = False
        try:
            while self._at_end:
                self._cursor.execute(self._at_end.pop())
        except self._driver_error:
            # The transaction did end as it should, so only the connection's next use may fail.
            self.close()

    def _settings_for(
        self, options: TransactionOptions
    ) -> tuple[dict[str, object], dict[str, object]]:
        """Return the settings that may stay after the transaction, and those that must not."""
        lock_wait = "DEFAULT" if options.shared else _whole_seconds(options.lock_wait)
        lasting: dict[str, object] = {
            "innodb_lock_wait_timeout": lock_wait,
            "lock_wait_timeout": lock_wait,
        }
        temporary: dict[str, object] = {}
        if options.shared:
            # After a deadlock that a service has caught, its later statements must not commit.
            temporary = {"autocommit": 0}
        silence = options.max_idle or options.timeout
        if self.product == "MariaDB":
            lasting["idle_transaction_timeout"] = _whole_seconds(silence) if silence else "DEFAULT"
            if options.timeout:
                temporary["max_statement_time"] = _whole_seconds(options.timeout)
        elif silence:
            temporary["wait_timeout"] = _whole_seconds(silence)
            if options.timeout:
                temporary["max_execution_time"] = _whole_seconds(options.timeout) * 1000
        return lasting, temporary


def supported_version(announced: str) -> tuple[str, str]:
    """Return the product and its number from what VERSION() says. Raise if that is too old."""
    product = "MariaDB" if "mariadb" in announced.lower() else "MySQL"
    numbers = tuple(map(int, re.findall(r"\d+", announced)[:3]))
    version = ".".join(map(str, numbers))
    if numbers < _OLDEST_VERSIONS[product]:
        oldest = ".".join(map(str, _OLDEST_VERSIONS[product]))
        raise ConfigError(f"{product} {version} is too old; queued needs {oldest} or later")
    return product, version


def holders_of(tokens: list[str]) -> str:
    """Build the query for the other connections whose latest transaction had one of the tokens."""
    tests = (f"IS_USED_LOCK({_token_lock(token, 'ID')}) IS NOT NULL" for token in tokens)
    return (
        "SELECT ID FROM information_schema.PROCESSLIST"
        f" WHERE ID <> CONNECTION_ID() AND ({' OR '.join(tests)})"
    )


def take_token(token: str) -> str:
    """Build the statement that makes `holders_of` find this connection."""
    return f"DO GET_LOCK({_token_lock(token)}, 0)"


def lock_name(text: str) -> str:
    """Make the name of a server-wide lock, which MySQL limits to 64 characters."""
    return f"queued {hashlib.sha256(text.encode()).hexdigest()[:32]}"


def _token_lock(token: str, connection_id: str = "CONNECTION_ID()") -> str:
    # A lock has one holder, and several connections share a token.
    return f"CONCAT('{lock_name(token)} ', {connection_id})"


def _whole_seconds(seconds: float) -> int:
    return max(1, ceil(min(seconds, _LONGEST_TIMEOUT)))
