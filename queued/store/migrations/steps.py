"""Defines what a migration is made of.

Each step after 0001 commits by itself and is recorded in `queue_migrations`, so that no lock is
held for long and an interrupted upgrade goes on where it stopped.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Target(NamedTuple):
    """Describes the database that statements are written for."""

    dialect: str
    schema: str | None

    @property
    def is_postgres(self) -> bool:
        return self.dialect == "postgresql"

    @property
    def is_mysql(self) -> bool:
        return self.dialect == "mysql"

    @property
    def now(self) -> str:
        """Return the SQL for the present instant, as the tables store one."""
        if self.is_mysql:
            return "UTC_TIMESTAMP(6)"
        return "clock_timestamp()" if self.is_postgres else "strftime('%Y-%m-%d %H:%M:%f', 'now')"

    def quoted(self, name: str) -> str:
        return f"`{name}`" if self.is_mysql else f'"{name}"'

    def qualified(self, name: str) -> str:
        return f"{self.quoted(self.schema)}.{name}" if self.schema else name

    def json_number(self, column: str, *path: int) -> str:
        """Return the SQL for the number, or NULL, at these indexes of nested JSON lists."""
        if self.is_postgres:
            return f"({column}::jsonb #>> '{{{','.join(map(str, path))}}}')::float8"
        function = "json_value" if self.is_mysql else "json_extract"
        return f"{function}({column}, '${''.join(f'[{index}]' for index in path)}')"

    def json_text(self, column: str, index: int) -> str:
        """Return the SQL for the text at an index of a JSON list."""
        if self.is_postgres:
            return f"({column}::json ->> {index})"
        element = f"json_extract({column}, '$[{index}]')"
        return f"json_unquote({element})" if self.is_mysql else element

    def insert_once(self, table: str, **values: str) -> str:
        """Return the statement that inserts a row of our own constants, unless it exists."""
        listed = ", ".join(f"'{value}'" for value in values.values())
        row = f"INTO {self.qualified(table)} ({', '.join(values)}) VALUES ({listed})"
        return f"INSERT IGNORE {row}" if self.is_mysql else f"INSERT {row} ON CONFLICT DO NOTHING"

    def limit_lock_waits(self) -> list[str]:
        """Return what makes a transaction give up soon on a lock that another one holds.

        On a server, producers line up behind a statement that is waiting to alter their table.
        """
        if self.is_mysql:
            return ["SET SESSION lock_wait_timeout = /*!80000 1 */ /*M! 0 */"]
        return ["SET LOCAL lock_timeout = '200ms'"] if self.is_postgres else []


class Step(NamedTuple):
    """Holds the statements of one change to the tables."""

    version: str
    name: str
    statements: Sequence[str]

    def record(self, target: Target) -> str:
        """Return the statement that records the step as done."""
        return target.insert_once("queue_migrations", version=self.version, step=self.name)
