"""Defines the tables of version 0001 for MySQL and MariaDB, which migration 0001 does not know.

Every statement commits by itself there, so each can be run again. The row in `queue_version` is
written last, and until then the tables count as missing.
"""

from queued.store.tables import VERSION_TABLE, WAKEUPS_TABLE

# Compares bytes, trailing spaces included. Each server runs only its own comment.
EXACT = "/*!80000 utf8mb4_0900_bin */ /*M! utf8mb4_nopad_bin */"
TABLE_OPTIONS = f"ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 COLLATE {EXACT}"
ID = "BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY"
INSTANT = "DATETIME(6)"
NOW = "(UTC_TIMESTAMP(6))"
# A key has room for 3,072 bytes, and a character takes four.
KEY_CHARACTERS = 760

# One longer than a name may be. Outside strict mode, a longer one is cut, and then fails its CHECK.
_NAME = "VARCHAR(256)"
_LONG_NAME = f"VARCHAR({KEY_CHARACTERS})"
_FLAG = "BOOLEAN NOT NULL DEFAULT false"
_HIDDEN = "/*!80023 INVISIBLE */ /*M! INVISIBLE */"

_UNFINISHED = (
    "(status = 'Pending' OR status = 'Processing' OR status = 'Error' AND run_at IS NOT NULL)"
)
_READY = (
    "holder IS NULL AND run_at IS NULL AND NOT parked"
    " AND (status = 'Pending' OR step = 'child_tasks_completed' OR step = 'cleanup')"
)
_QUEUE_COLUMNS = {
    "id": ID,
    "model": f"{_NAME} NOT NULL",
    "status": "VARCHAR(16) NOT NULL DEFAULT 'Pending'",
    "run_category": f"{_NAME} NOT NULL DEFAULT 'default'",
    "payload": "LONGTEXT",
    "meta_data": "LONGTEXT",
    "number_of_trials": "INTEGER NOT NULL DEFAULT 0",
    "priority": "INTEGER NOT NULL DEFAULT 0",
    "run_at": INSTANT,
    "max_executions": "INTEGER",
    "timeout": "DOUBLE",
    "deadline": INSTANT,
    "unique_key": _NAME,
    "parent_id": "BIGINT",
    **dict.fromkeys(("executed", "child_failed", "break_on_child_fail"), _FLAG),
    "processor_id": "LONGTEXT",
    "created": f"{INSTANT} NOT NULL DEFAULT {NOW}",
    **dict.fromkeys(("first_processed", "last_processed", "finished"), INSTANT),
    **dict.fromkeys(("result", "error_type", "error"), "LONGTEXT"),
    "root_id": "BIGINT",
    "place": "BIGINT",
    "depth": "INTEGER NOT NULL DEFAULT 0",
    "step": "VARCHAR(32)",
    "holder": "BIGINT",
    "claim": "BIGINT",
    **dict.fromkeys(("stopping", "holds", "parked"), _FLAG),
    **dict.fromkeys(("has_completed", "has_cleanup", "replayed"), _FLAG),
    "cleanup_starts": "INTEGER",
    "trials_before": "INTEGER",
    "unique_for": "DOUBLE",
    "due": INSTANT,
    "progress_done": "DOUBLE",
    "progress_total": "DOUBLE",
    # See backends/mysql/unique_keys.py.
    "key_checked": f"{_FLAG} {_HIDDEN}",
}
# These stand in for partial indexes: see backends/mysql/indexes.py.
_GENERATED = {
    "ready_category": (_NAME, f"IF({_READY}, run_category, NULL)"),
    "has_place": ("BOOLEAN", "place IS NOT NULL"),
    "negated_priority": ("BIGINT", "-priority"),
    "negated_depth": ("INTEGER", "IF(place IS NULL, 0, -depth)"),
    "stopping_holder": ("BIGINT", "IF(stopping, holder, NULL)"),
    "open_deadline": (INSTANT, f"IF(holder IS NULL AND {_UNFINISHED}, deadline, NULL)"),
    "open_parent_id": ("BIGINT", f"IF({_UNFINISHED}, parent_id, NULL)"),
    "holding_category": (_NAME, "IF(holds, run_category, NULL)"),
    "parked_category": (_NAME, "IF(parked, run_category, NULL)"),
    "is_error": ("BOOLEAN", "status = 'Error'"),
    "unchecked_key": (_NAME, "IF(key_checked, NULL, unique_key)"),
}
_INDEXES = {
    # It also finds a processor's tasks, so that a start and an end each change only one index.
    "ready": "ready_category, holder, has_place, negated_priority, place, negated_depth, id",
    "stopping": "stopping_holder",
    "timers": "run_at, id",
    "deadlines": "open_deadline",
    "children": "parent_id, id",
    "open_children": "open_parent_id, id",
    "holding": "holding_category",
    "parked": "parked_category",
    "errors": "is_error, id",
    "unchecked_keys": "unchecked_key, id",
}


def _lacks(column: str, byte: str) -> str:
    return f"instr(CAST({column} AS BINARY), X'{byte}') = 0"


def _is_unicode(column: str) -> str:
    """Refuse encoded surrogates. The servers take them for UTF-8, but no driver can read them."""
    converted = f"CONVERT(CONVERT({column} USING utf16) USING utf8mb4)"
    return f"({_lacks(column, 'ED')} OR length({converted}) = length({column}))"


_CHECKS = {
    "status": "status IN ('Pending', 'Processing', 'Complete', 'Error', 'Cancelled')",
    **{
        name: f"char_length({name}) BETWEEN 1 AND 255 AND {_lacks(name, '00')}"
        f" AND {_is_unicode(name)}"
        for name in ("model", "run_category", "unique_key")
    },
    **{name: _is_unicode(name) for name in ("payload", "meta_data")},
    "number_of_trials": "number_of_trials BETWEEN 0 AND 2000000000",
    "max_executions": "max_executions >= 0",
    "timeout": "timeout > 0 AND timeout < 4e9",
    # Depending on sql_mode, a date may have a month or a day of zero.
    **{
        name: f"year({name}) BETWEEN 1970 AND 9998 AND month({name}) > 0 AND day({name}) > 0"
        for name in ("run_at", "deadline")
    },
    "created": "year(created) >= 1970 AND month(created) > 0 AND day(created) > 0",
    **{name: f"{name} IN (0, 1)" for name in ("executed", "child_failed", "break_on_child_fail")},
}


def _required(kind: str, *names: str) -> list[str]:
    return [f"`{name}` {kind} NOT NULL" for name in names]


_TABLES = {
    VERSION_TABLE: ["version_num VARCHAR(32) PRIMARY KEY"],
    "queue": [
        *(f"{name} {kind}" for name, kind in _QUEUE_COLUMNS.items()),
        *(f"{name} {kind} AS ({sql}) STORED {_HIDDEN}" for name, (kind, sql) in _GENERATED.items()),
        *(f"INDEX queue_{name} ({columns})" for name, columns in _INDEXES.items()),
        *(f"CONSTRAINT queue_valid_{name} CHECK ({check})" for name, check in _CHECKS.items()),
    ],
    "queue_trials": [
        f"id {ID}",
        "task_id BIGINT NOT NULL",
        "trial INTEGER NOT NULL",
        "step LONGTEXT NOT NULL",
        "processor_id LONGTEXT",
        f"started {INSTANT}",
        f"ended {INSTANT} NOT NULL",
        *_required("LONGTEXT", "error_type", "error"),
        "INDEX queue_trials_task (task_id)",
    ],
    "queue_keys": [
        f"unique_key {_NAME} PRIMARY KEY",
        "task_id BIGINT NOT NULL",
        f"held_until {INSTANT}",
    ],
    "queue_processors": [
        f"id {ID}",
        *_required("LONGTEXT", "token", "name", "host", "categories", "rules"),
        *_required("INTEGER", "pid", "workers"),
        *_required(INSTANT, "started", "renewed", "expires"),
    ],
    "queue_turns": ["holder BIGINT PRIMARY KEY", "number BIGINT NOT NULL"],
    "queue_lanes": [
        f"run_category {_NAME}",
        "seat INTEGER",
        "holder BIGINT NOT NULL",
        "PRIMARY KEY (run_category, seat)",
    ],
    "queue_pauses": [
        f"pattern {_LONG_NAME} PRIMARY KEY",
        "prefix BOOLEAN NOT NULL",
        "INDEX queue_pauses_prefixes (prefix)",
    ],
    "queue_limits": [f"name {_LONG_NAME} PRIMARY KEY", "starts LONGTEXT NOT NULL"],
    "queue_schedules": [
        f"name {_LONG_NAME} PRIMARY KEY",
        "spec LONGTEXT NOT NULL",
        f"next_at {INSTANT} NOT NULL",
        "task_id BIGINT",
    ],
    "queue_settings": [f"name {_LONG_NAME} PRIMARY KEY", "value LONGTEXT NOT NULL"],
    "queue_outbox": [f"id {ID}", *_required("LONGTEXT", "message_id", "routing_key", "body")],
    "queue_activity": [
        "minute BIGINT",
        f"label {_LONG_NAME}",
        *_required("BIGINT", "completed", "failed", "waits"),
        *_required("DOUBLE", "duration", "waited"),
        "PRIMARY KEY (minute, label)",
    ],
    WAKEUPS_TABLE: [f"id {ID}", "sender VARCHAR(64) NOT NULL DEFAULT ''"],
}


def create_tables(schema: str | None) -> list[str]:
    """Return the statements that create the tables, but leave `queue_version` empty."""
    prefix = f"`{schema}`." if schema else ""
    statements = [f"CREATE DATABASE IF NOT EXISTS `{schema}`"] if schema else []
    for name, parts in _TABLES.items():
        body = ",\n    ".join(parts)
        statements.append(
            f"CREATE TABLE IF NOT EXISTS {prefix}{name} (\n    {body}\n) {TABLE_OPTIONS}"
        )
    return statements
