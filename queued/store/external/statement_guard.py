"""Refuses the SQL by which a transactional service would end its own transaction."""

import re

from queued.errors import QueuedError
from queued.store.backends.base import Backend

# A later END is no commit: it closes the body of a function or a trigger.
_END = re.compile(r"END\b", re.IGNORECASE)
_ENDINGS = re.compile(
    r"(COMMIT|ABORT|PREPARE\s+TRANSACTION|ROLLBACK(?!(\s+WORK|\s+TRANSACTION)?\s+TO\b))\b",
    re.IGNORECASE,
)


def check(backend: Backend, sql: str) -> None:
    """Raise if any of the statements in `sql` would commit or roll back."""
    bare = backend.quoted.sub(lambda quoted: f" {''.join(quoted.groups(''))} ", sql)
    statements = [statement.strip() for statement in bare.split(";")]
    if _END.match(statements[0]) or any(map(_ENDINGS.match, statements)):
        raise QueuedError(
            "a transactional service must not commit or roll back: return to commit, raise to "
            "roll back, or use a savepoint"
        )
    if any(map(backend.commits, statements)):
        raise QueuedError(
            "this statement would commit a transactional service's transaction, as every "
            "change of a table does on this database; run it on a connection of its own"
        )
