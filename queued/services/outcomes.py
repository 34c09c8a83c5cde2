"""Turns what a service has returned or raised into an outcome."""

import os
import traceback
from typing import Any

from queued.domain.checkpoints import CALL, Stopped, Suspended
from queued.domain.execution import (
    CLEANUP,
    RETURNED,
    Effects,
    Outcome,
    OutcomeKind,
    Snooze,
    new_tuple,
)
from queued.errors import Fail
from queued.payloads.values import dump_json, is_plain_json, storable
from queued.services.context import ExecutionContext

_OUR_FOLDER = os.path.dirname(__file__) + os.sep
_LOOP_FILES = ("/asyncio/base_events.py", "/asyncio/events.py")
_DEFAULTS = Outcome(RETURNED)[7:]


def success(context: ExecutionContext, value: Any, duration: float) -> Outcome:
    """Return the outcome of a service that returned `value`."""
    result = problem = typed = None
    if value is not None:
        try:
            result = dump_json(value, "the result", "result")
        except BaseException as error:  # The work is done, whatever a serializer raises.
            problem = storable(_error_text(error).partition("\n")[0])
    if result and context.row.role == CALL and not is_plain_json(value):
        from queued.services.checkpoints.results import typed_result

        typed = typed_result(value)
    has_effects = context.children or context.messages or typed
    effects = Effects(context.children, context.messages, typed) if has_effects else None
    values = RETURNED, duration, result, None, None, 0.0, effects, *_DEFAULTS
    outcome: Outcome = new_tuple(Outcome, values)
    if problem is None or context.row.phase == CLEANUP:  # A cleanup's result is never stored.
        return outcome
    return outcome.without_result(problem)


def failure(error: BaseException, duration: float) -> Outcome:
    """Return the outcome of a service that raised `error`."""
    if isinstance(error, Snooze):
        return Outcome(
            OutcomeKind.SNOOZED, duration, snooze=error.seconds, closes_limit=error.limit
        )
    if isinstance(error, Suspended):
        return Outcome(OutcomeKind.SUSPENDED, duration, waits=tuple(error.waits))
    if isinstance(error, Stopped):
        return error.outcome._replace(duration=duration)
    kind = OutcomeKind.FAILED_PERMANENTLY if isinstance(error, Fail) else OutcomeKind.RAISED
    return Outcome(
        kind, duration, None, storable(type(error).__name__), storable(_error_text(error))
    )


def _error_text(error: BaseException) -> str:
    """Return the message, and then the traceback from the service's own code on."""
    details = traceback.TracebackException.from_exception(error)
    while details.stack and _is_internal(details.stack[0].filename):
        del details.stack[0]
    if not details.stack:
        return str(details)
    # Lists, logs and spans show the first line, which must not be the traceback's heading.
    message = str(details).strip() or "(no message)"
    return f"{message}\n\n{''.join(details.format())}".strip()


def _is_internal(file: str) -> bool:
    return file.startswith(_OUR_FOLDER) or file.endswith(_LOOP_FILES)
