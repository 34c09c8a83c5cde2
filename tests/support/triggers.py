"""Triggers with which an application's database refuses some writes."""

from tests.support.mysql import as_administrator, is_mysql

MESSAGE = "against the house rules"


def refuse(project, event, condition, *, table="queue", name="house_rule", action=None):
    """Make `event` ("UPDATE", say) fail for the rows that meet `condition`, with MESSAGE.

    `action` is "discard" to skip the write with no error, "rollback" to end the whole transaction
    (SQLite), or "deferred" to fail at the commit (PostgreSQL). Elsewhere the last two just fail,
    and on MariaDB all three.
    """
    row = f"ON {table} FOR EACH ROW WHEN ({condition})"
    if project.database_url.startswith("sqlite"):
        how = {"discard": "IGNORE", "rollback": f"ROLLBACK, '{MESSAGE}'"}
        body = f"SELECT RAISE({how.get(action, f'ABORT, {MESSAGE!r}')})"
        project.sql(f"CREATE TRIGGER {name} BEFORE {event} {row} BEGIN {body}; END")
        return
    if is_mysql(project.database_url):
        body = f"IF {condition} THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = '{MESSAGE}'; END IF"
        # Before an INSERT, a row has no id yet.
        trigger = f"CREATE TRIGGER {name} AFTER {event} ON {table} FOR EACH ROW {body}"
        as_administrator(project.database_url, trigger)
        return
    body = "RETURN NULL" if action == "discard" else f"RAISE EXCEPTION '{MESSAGE}'"
    project.sql(
        f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; END $$"
    )
    trigger = f"TRIGGER {name} BEFORE {event} {row}"
    if action == "deferred":
        row = row.replace("FOR EACH", "DEFERRABLE INITIALLY DEFERRED FOR EACH")
        trigger = f"CONSTRAINT TRIGGER {name} AFTER {event} {row}"
    project.sql(f"CREATE {trigger} EXECUTE FUNCTION {name}()")


def allow(project, name="house_rule"):
    """Remove what `refuse` has made."""
    if project.database_url.startswith("sqlite"):
        project.sql(f"DROP TRIGGER {name}")
    elif is_mysql(project.database_url):
        as_administrator(project.database_url, f"DROP TRIGGER {name}")
    else:
        project.sql(f"DROP FUNCTION {name}() CASCADE")
