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


SABOTAGES = {"exclusion": exclusion, "fencing": fencing}

if __name__ == "__main__":
    SABOTAGES[sys.argv.pop(1)]()
    from queued.cli import main

    main()
