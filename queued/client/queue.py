"""Provides `Queue`, the client that applications and the command line use.

Its three groups of methods do not call each other, and each has a module of its own.
"""

from queued.client.adding import Adding
from queued.client.changing import Changing
from queued.client.inspecting import Inspecting


class Queue(Adding, Inspecting, Changing):
    """Adds, inspects, retries, cancels and pauses tasks.

    It connects on first use, and is safe across threads and across fork.
    """
