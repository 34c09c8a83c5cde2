"""Holds the options of tables on MySQL, and what migration 0001 adds to `queue` only there."""

# Compares bytes, trailing spaces included. Each server runs only its own comment.
EXACT = "/*!80000 utf8mb4_0900_bin */ /*M! utf8mb4_nopad_bin */"
TABLE_OPTIONS = f"ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 COLLATE {EXACT}"

_NAME = "VARCHAR(256)"
_HIDDEN = "/*!80023 INVISIBLE */ /*M! INVISIBLE */"

_READY = (
    "holder IS NULL AND run_at IS NULL AND NOT parked"
    " AND (status = 'Pending' OR step = 'child_tasks_completed' OR step = 'cleanup')"
)
# These stand in for partial indexes: see backends/mysql/compiler.py.
_GENERATED = {
    "ready_category": (_NAME, f"IF({_READY}, run_category, NULL)"),
    "has_place": ("BOOLEAN", "place IS NOT NULL"),
    "negated_priority": ("BIGINT", "-priority"),
    "negated_depth": ("INTEGER", "IF(place IS NULL, 0, -depth)"),
    "stopping_holder": ("BIGINT", "IF(stopping, holder, NULL)"),
    "open_deadline": ("DATETIME(6)", "IF(holder IS NULL AND {unfinished}, deadline, NULL)"),
    "open_parent_id": ("BIGINT", "IF({unfinished}, parent_id, NULL)"),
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


CHECKS = {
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


def queue_additions(unfinished: str) -> list[str]:
    """Return the hidden columns and the indexes of `queue`, given the test for unfinished tasks."""
    generated = (
        f"{name} {kind} AS ({sql.format(unfinished=unfinished)}) STORED {_HIDDEN}"
        for name, (kind, sql) in _GENERATED.items()
    )
    return [
        # See backends/mysql/unique_keys.py.
        f"key_checked BOOLEAN NOT NULL DEFAULT false {_HIDDEN}",
        *generated,
        *(f"INDEX queue_{name} ({columns})" for name, columns in _INDEXES.items()),
    ]
