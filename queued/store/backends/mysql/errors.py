"""Turns the errors of MySQL, MariaDB and their drivers into ours."""

from queued.errors import Conflict, DatabaseError, Refused, SerializationFailure

DUPLICATE_COLUMN, DUPLICATE_INDEX = 1060, 1061
NO_SUCH_CONNECTION, NOT_OWNER = 1094, 1095
DEADLOCK = 1213
NO_PRIVILEGE = 1227
NO_SUCH_SAVEPOINT = 1305
# What NOWAIT raises on MariaDB, and on MySQL.
LOCKED = (1205, 3572)

# A deadlock, and a row that has changed since MariaDB's snapshot. Both undo the transaction.
_SERIALIZATION_FAILURES = (DEADLOCK, 1020)
_CLIENT_ERRORS = range(2000, 3000)
_READ_ONLY = "it is a read-only standby, so point database_url at the primary"
_DISK_FULL = "free some disk space"
_GRANT = "grant that to this user, or run `queue db upgrade` as one who has it"
_CREDENTIALS = "correct the user and password in database_url, or their grants"
_RUNNING = "check that it is running, and database_url"
# The errors that are about the connection or the server. Any other is about the statement.
_TRANSIENT = {
    **dict.fromkeys((1040, 1053, 1129, 1152, 1158, 1159, 1160, 1161, 1203, 1927, 4031), _RUNNING),
    **dict.fromkeys((1045, 1130, 1698, 1820, 3118), _CREDENTIALS),
    **dict.fromkeys((1290, 1792, 1836), _READ_ONLY),
    **dict.fromkeys((3, 1021, 1114), _DISK_FULL),
    1044: "create the database and grant this user all privileges on it, or correct database_url",
    1049: "create it, or correct database_url",
    1665: "set the server's binlog_format to ROW or MIXED",
    # A failure of the server's resources or storage, a killed statement, or a statement timeout.
    **dict.fromkeys((1030, 1037, 1038, 1041, 1047, 1180, 1206, 1226, 1317, 1412, 1969, 3024), ""),
}
_REMEDIES = {1142: _GRANT, 1143: _GRANT, 1301: "raise the server's max_allowed_packet"}


def code_of(error: BaseException) -> int:
    """Return the number of a driver's error, also through SQLAlchemy's. It is 0 if it has none."""
    arguments = getattr(error, "orig", error).args
    return arguments[0] if arguments and isinstance(arguments[0], int) else 0


def translate(error: Exception, where: str) -> DatabaseError:
    """Turn a driver's error into ours. `where` names the database."""
    code = code_of(error)
    cause = str(error.args[-1] if error.args else "").strip() or "the connection is closed"
    if code in _SERIALIZATION_FAILURES:
        return SerializationFailure(f"{where}: {cause}")
    if code in LOCKED:
        return Conflict(f"{where}: {cause}; another transaction holds rows of the queue")
    remedy = _RUNNING if not code or code in _CLIENT_ERRORS else _TRANSIENT.get(code)
    if remedy == _RUNNING:
        return DatabaseError(f"cannot reach {where}: {cause}; {remedy}")
    kind = Refused if remedy is None else DatabaseError
    return kind("; ".join(filter(None, [f"{where}: {cause}", remedy or _REMEDIES.get(code)])))
