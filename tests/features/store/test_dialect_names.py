"""Code outside the backends and the migrations does not know which database it runs on."""

import ast
import re
from pathlib import Path

import pytest

import queued
from tests.support.syntax import parse

PACKAGE = Path(queued.__file__).parent
NAME = re.compile(r"postgres|psycopg|sqlite|mysql|mariadb", re.IGNORECASE)
DIALECT_SQL = re.compile(r"\bPRAGMA\b|\bpg_\w+|\bSET LOCAL\b|\bON CONFLICT\b|\bBEGIN IMMEDIATE\b")
DIALECT_METHODS = {"returning", "lateral", "on_conflict_do_nothing", "on_conflict_do_update"}
# The configuration must tell a file from a server without importing the store.
EXPECTED = {"parsing/urls.py": ["sqlite"]}


def dialect_mentions(source):
    """Find names, values and SQL of one database. Text with a space may name one to a reader."""
    found = []
    for node in ast.walk(parse(source)):
        for _, value in ast.iter_fields(node):
            if not isinstance(value, str):
                continue
            names_one = NAME.search(value) and " " not in value
            is_method = isinstance(node, ast.Attribute) and value in DIALECT_METHODS
            if names_one or is_method or DIALECT_SQL.search(value):
                found.append(value)
    return found


def test_only_backends_and_migrations_know_a_dialect():
    files = {file.relative_to(PACKAGE).as_posix(): file for file in PACKAGE.rglob("*.py")}
    found = {
        name: dialect_mentions(file.read_text())
        for name, file in files.items()
        if not name.startswith(("store/backends/", "store/migrations/"))
    }

    assert {name: mentions for name, mentions in found.items() if mentions} == EXPECTED


@pytest.mark.parametrize(
    "source",
    [
        "if session.is_postgres: pass",
        "def take(is_postgres): pass",
        "same = dialect.name == 'postgresql'",
        "from sqlite3 import complete_statement",
        "import psycopg",
        "url = f'sqlite:///{path}'",
        "session.script('PRAGMA synchronous = NORMAL')",
        "func.pg_notify(channel)",
        "update(queue).returning(q.id)",
    ],
)
def test_the_check_finds(source):
    assert dialect_mentions(source)


def test_the_check_allows_a_message_that_names_a_database():
    assert not dialect_mentions("raise ConfigError('schema is for PostgreSQL')")
