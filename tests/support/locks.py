"""Tells a test when its other threads have reached a lock."""

from tests.support.mysql import as_administrator, is_mysql

_POSTGRES = (
    "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
)
_MYSQL = (
    "SELECT 1 FROM information_schema.processlist WHERE db = DATABASE()"
    " AND id <> CONNECTION_ID() AND info REGEXP 'INSERT|GET_LOCK' AND time >= 1"
)


def lock_waits(project):
    """Count the connections to the project's database whose INSERT waits for a lock."""
    url = project.database_url
    return len(as_administrator(url, _MYSQL) if is_mysql(url) else project.sql(_POSTGRES))
