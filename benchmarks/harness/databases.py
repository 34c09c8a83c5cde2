"""Scratch databases. A fixture is built once, and each run gets its own copy."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from sqlalchemy import Connection, NullPool, Row, create_engine, text

from tests.support.mysql import MariaDB, MySQL
from tests.support.postgres import Postgres


class Database:
    """A database, and a folder for the files of whatever runs on it."""

    title: str
    url: str
    begin_snapshot: str

    def __init__(self, scratch: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=scratch))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.folder)

    @contextlib.contextmanager
    def connect(self, isolation: str = "AUTOCOMMIT") -> Iterator[Connection]:
        url = self.url.replace("postgresql:", "postgresql+psycopg:")
        url = url.replace("mysql:", "mysql+pymysql:")
        with create_engine(url, poolclass=NullPool, isolation_level=isolation).connect() as opened:
            yield opened

    def sql(self, statement: str, **parameters: Any) -> list[Row[Any]]:
        with self.connect() as connection:
            result = connection.execute(text(statement), parameters)
            return list(result) if result.returns_rows else []

    def scalar(self, query: str, **parameters: Any) -> Any:
        return self.sql(query, **parameters)[0][0]

    def settle(self) -> None:
        """Do the upkeep that the database would have done by itself, given time."""

    def prefer_indexes(self, connection: Connection) -> None:
        """Keep the harness's own look-ups off a table scan, whatever the statistics say."""

    @property
    def server_pid(self) -> int | None:
        return None

    def sizes(self) -> dict[str, float]:
        """The megabytes that each table takes, with its indexes."""
        raise NotImplementedError

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """Hold a snapshot, as a backup does."""
        with self.connect() as reader:
            reader.execute(text(self.begin_snapshot))
            reader.execute(text("SELECT count(*) FROM queue"))
            yield
            reader.execute(text("COMMIT"))

    def copy(self) -> "Database":
        raise NotImplementedError


class SQLiteDatabase(Database):
    title = "SQLite"
    begin_snapshot = "BEGIN"

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch)
        self.url = f"sqlite:///{self.folder / 'queue.db'}"

    def settle(self) -> None:
        self.sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def sizes(self) -> dict[str, float]:
        return {file.name: file.stat().st_size / 1e6 for file in self.folder.glob("queue.db*")}

    def copy(self) -> Database:
        self.settle()
        twin = SQLiteDatabase(self.folder.parent)
        shutil.copy(self.folder / "queue.db", twin.folder)
        os.sync()  # or the run's first commit would pay for the copy
        return twin


class PostgresDatabase(Database):
    title = "PostgreSQL"
    begin_snapshot = "BEGIN ISOLATION LEVEL REPEATABLE READ"

    def __init__(self, scratch: Path, server: Postgres, template: str = "template1") -> None:
        super().__init__(scratch)
        self.server = server
        self.name = self.folder.name
        self.url = server.url(self.name)
        # A copy through the log would set off a checkpoint in the middle of the run.
        recent = int(server.sql("SHOW server_version_num")[0][0]) >= 150000
        strategy = "STRATEGY FILE_COPY" if recent else ""
        server.sql(f'CREATE DATABASE "{self.name}" TEMPLATE "{template}" {strategy}')

    def __exit__(self, *_: object) -> None:
        self.server.drop_database(self.url)
        super().__exit__()

    @property
    def server_pid(self) -> int:
        return self.server.process.pid

    def sizes(self) -> dict[str, float]:
        query = "SELECT relname, pg_total_relation_size(relid) FROM pg_stat_user_tables"
        return {name: size / 1e6 for name, size in self.sql(query)}

    def settle(self) -> None:
        self.sql("VACUUM ANALYZE")
        self.sql("CHECKPOINT")

    def prefer_indexes(self, connection: Connection) -> None:
        connection.execute(text("SET enable_seqscan = off; SET enable_sort = off; SET jit = off"))

    def copy(self) -> Database:
        return PostgresDatabase(self.folder.parent, self.server, self.name)


class MySQLDatabase(Database):
    """On MariaDB or on MySQL."""

    begin_snapshot = "START TRANSACTION WITH CONSISTENT SNAPSHOT"

    def __init__(self, scratch: Path, server: MariaDB | MySQL) -> None:
        super().__init__(scratch)
        self.server, self.title = server, type(server).__name__
        self.name = f"queued_{self.folder.name}"
        self.url = server.create_database(self.name)

    def __exit__(self, *_: object) -> None:
        self.server.drop_database(self.url)
        super().__exit__()

    @contextlib.contextmanager
    def connect(self, isolation: str = "AUTOCOMMIT") -> Iterator[Connection]:
        with super().connect(isolation) as connection:
            # So that `fixtures.insert` can be standard SQL.
            depth = "/*!80000 cte_max_recursion_depth */ /*M! max_recursive_iterations */"
            connection.exec_driver_sql(f"SET sql_mode = 'PIPES_AS_CONCAT', {depth} = 100000000")
            yield connection

    @property
    def server_pid(self) -> int:
        return self.server.process.pid

    def sizes(self) -> dict[str, float]:
        query = (
            "SELECT table_name, data_length + index_length FROM information_schema.tables"
            " WHERE table_schema = database()"
        )
        return {name: size / 1e6 for name, size in self.sql(query)}

    def settle(self) -> None:
        # This writes out the changed pages, which a run would otherwise pay for.
        tables = ", ".join(f"{self.name}.`{table}`" for (table,) in self.sql("SHOW TABLES"))
        self.server.sql(f"FLUSH TABLES {tables} FOR EXPORT")

    def copy(self) -> Database:
        twin = MySQLDatabase(self.folder.parent, self.server)
        stored = (
            "SELECT table_name, group_concat('`', column_name, '`') FROM information_schema.columns"
            " WHERE table_schema = database() AND coalesce(generation_expression, '') = ''"
            " GROUP BY table_name"
        )
        for table, columns in self.sql(stored):
            original = f"{self.name}.`{table}`"
            twin.sql(f"CREATE TABLE `{table}` LIKE {original}")
            twin.sql(f"INSERT INTO `{table}` ({columns}) SELECT {columns} FROM {original}")
        twin.settle()
        return twin
