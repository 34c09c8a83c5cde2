"""Gives our own connections the per-transaction settings and locks that these servers lack."""

import contextlib
import hashlib
import os
import re
from collections.abc import Mapping
from math import ceil
from typing import Any

from queued.errors import ConfigError
from queued.store.backends.base import TransactionOptions
from queued.store.backends.mysql import drivers
from queued.store.backends.mysql.settings import SettingsSwitch, assignments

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


class OwnConnection:
    """Wraps a driver's connection, and undoes at a transaction's end what was meant for it only."""

    def __init__(self, raw: Any, driver_error: type[Exception]) -> None:
        self.raw = raw
        self.in_transaction = False
        self.is_shared = False
        self.isolation_level = READ_COMMITTED
        self.product = ""
        self.version = ""
        self.max_allowed_packet = 0
        self._driver_error = driver_error
        self._process = os.getpid()
        self._cursor = drivers.plain_cursor(raw)
        self._settings: Mapping[str, object] = {}
        self._token: str | None = None
        self._switch = SettingsSwitch(self._send)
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
        facts = self._switch.facts
        self.max_allowed_packet = facts.max_allowed_packet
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
            return self._switch(sql)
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
        if options.shared and options.token is not None and (facts := self._switch.facts).ours:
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
            drivers.shut_down(self.raw)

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
