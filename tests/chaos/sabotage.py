"""`python -m tests.chaos.sabotage NAME ARGS`: the `queue` command, with a safeguard broken.

The checker must fail such a run. queued itself has no switch for any of this.
"""

import sys
from unittest.mock import patch

import sqlalchemy


def exclusion():
    """Every processor is granted every lane that it asks for."""
    patch("queued.store.coordination.lanes.take", lambda session, _, wanted: set(wanted)).start()


def fencing():
    """A takeover leaves the old processor able to write, to tasks that it no longer holds."""
    # First, because the store's other modules build their statements from it.
    patch("queued.store.statements.HELD_BY_PROCESSOR", sqlalchemy.true()).start()
    from queued.store.coordination import processors

    patch.object(processors, "_FENCE", sqlalchemy.select(1)).start()
    patch.object(processors, "_UNREGISTER", sqlalchemy.select(1)).start()


def containment():
    """Tasks stay shared after a crash, and a hung thread's category goes on without it."""
    from queued.processor.pool.shared import SharedWorker

    def give_up(worker, slot, now):
        worker._report(slot.claim, slot.stop_outcome)
        del worker._tasks[slot.claim.rows[0].id]

    patch("queued.store.tasks.claiming.crashed_while_shared", lambda *_: set()).start()
    patch.object(SharedWorker, "_mark_stuck", give_up).start()


SABOTAGES = {"exclusion": exclusion, "fencing": fencing, "containment": containment}

if __name__ == "__main__":
    SABOTAGES[sys.argv.pop(1)]()
    from queued.cli import main

    main()
