"""`python -m tests.chaos.sabotage NAME ARGS`: the `queue` command, with a safeguard broken.

The checker must fail such a run. queued itself has no switch for any of this.
"""

import sys
from unittest.mock import patch

import sqlalchemy


def exclusion():
    """Every processor is granted every lane that it asks for."""
    patch("queued.store.categories.lanes.take", lambda session, _, wanted: set(wanted)).start()


def fencing():
    """A takeover leaves the old processor able to write, to tasks that it no longer holds."""
    # First, because the store's other modules build their statements from it.
    patch("queued.store.statements.HELD_BY_PROCESSOR", sqlalchemy.true()).start()
    from queued.store.processors import leases

    patch.object(leases, "_FENCE", sqlalchemy.select(1)).start()
    patch.object(leases, "_UNREGISTER", sqlalchemy.select(1)).start()


def allowances():
    """No processor sees what the others run, or what has started before."""
    patch("queued.store.categories.allowances.assign_permits", lambda *_: None).start()
    patch("queued.store.categories.allowances.write", lambda *_: None).start()


def containment():
    """Tasks stay shared after a crash, and a hung thread's category goes on without it."""
    from queued.domain import execution
    from queued.processor.pools.shared import SharedWorker

    def give_up(worker, slot, now):
        worker._report(slot.claim, slot.stop_outcome)
        del worker._tasks[slot.claim.rows[0].id]

    def crashed(how, duration=0.0):
        return execution.interrupted(f"its shared worker {how}", duration)

    patch.object(execution, "crashed_in_shared_worker", crashed).start()
    patch.object(SharedWorker, "_mark_stuck", give_up).start()


def forgotten_ticks():
    """Firing a stored schedule does not move its next tick on."""
    from queued.store import schedules

    patch.object(schedules, "_ADVANCE", schedules._NOTE_TASK).start()


def late_replacements():
    """A debounced add gives its payload to a holder that has already started."""
    from queued.store.tables import q, queue
    from queued.store.tasks import debouncing

    is_holder = q.id == sqlalchemy.bindparam("task")
    replace = queue.update().where(is_holder).values({q.payload: sqlalchemy.bindparam("payload")})
    patch.object(debouncing, "_REPLACEABLE", sqlalchemy.select(q.id).where(is_holder)).start()
    patch.object(debouncing, "_REPLACE", replace).start()


SABOTAGES = {
    "allowances": allowances,
    "exclusion": exclusion,
    "fencing": fencing,
    "containment": containment,
    "tenants": forgotten_ticks,
}
PRODUCER_SABOTAGES = {"tenants": late_replacements}

if __name__ == "__main__":
    SABOTAGES[sys.argv.pop(1)]()
    from queued.cli import main

    main()
