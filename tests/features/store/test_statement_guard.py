"""Which SQL a transactional service may not run."""

import pytest

from queued import QueuedError
from queued.store.backends import registry
from queued.store.external.service_transaction import check_statement

URLS = {"sqlite": "sqlite:////queue.db", "postgresql": "postgresql:///x", "mysql": "mysql:///x"}
ENDINGS = [
    "commit",
    "END",
    "/* first */ -- second\n COMMIT AND CHAIN",
    "INSERT INTO t VALUES ('a;'); COMMIT",
    "ROLLBACK",
    "ROLLBACK WORK",
]
HARMLESS = [
    "ROLLBACK TO SAVEPOINT a",
    "INSERT INTO t VALUES ('it''s; COMMIT') /* ; COMMIT */ -- ; COMMIT",
    'SELECT CASE WHEN a THEN 1 END AS "; ROLLBACK"',
]
OWN_ENDINGS = {
    "sqlite": [r"SELECT '\'; COMMIT; SELECT '\'"],
    "postgresql": ["ABORT", "PREPARE TRANSACTION 'a'", "SELECT $$'$$; COMMIT; SELECT ''"],
    "mysql": [
        "# why\nTRUNCATE t",
        r"INSERT INTO t VALUES ('\''); TRUNCATE t; SELECT ''",
        "/*!40000 ALTER TABLE t DISABLE KEYS */",
        "/*M! TRUNCATE t */",
        "CREATE/**/TABLE t (n int)",
        "SET foreign_key_checks = 0, @@session.autocommit = 1",
        "SET STATEMENT max_statement_time = 1 FOR TRUNCATE t",
        "EXECUTE IMMEDIATE 'TRUNCATE t'",
        "PREPARE s FROM 'DROP TABLE t'",
        "BEGIN NOT ATOMIC TRUNCATE t; END",
        "ANALYZE LOCAL TABLE t",
        "SET PASSWORD = 'x'",
    ],
}
OWN_HARMLESS = {
    "sqlite": ["CREATE TRIGGER a AFTER INSERT ON t BEGIN SELECT 1; END"],
    "postgresql": ["TRUNCATE t", "SELECT $a$ $$; COMMIT $a$", r"SELECT E'\'; COMMIT'"],
    "mysql": [
        "CREATE TEMPORARY TABLE t (n int)",
        r"INSERT INTO `a; DROP` VALUES ('\'; TRUNCATE t')",
        "SET @was = @@autocommit",
        "PREPARE s FROM 'SELECT 1'; DROP PREPARE s",
    ],
}


def check(dialect, sql):
    check_statement(registry.backend_for(registry.parse_url(URLS[dialect]), None), sql)


def cases(common, own):
    return [(dialect, sql) for dialect in URLS for sql in (*common, *own[dialect])]


@pytest.mark.parametrize(("dialect", "sql"), cases(ENDINGS, OWN_ENDINGS))
def test_sql_that_ends_the_transaction_is_refused(dialect, sql):
    with pytest.raises(QueuedError, match="commit"):
        check(dialect, sql)


@pytest.mark.parametrize(("dialect", "sql"), cases(HARMLESS, OWN_HARMLESS))
def test_other_sql_is_let_through(dialect, sql):
    check(dialect, sql)
