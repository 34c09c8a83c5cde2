"""Tunes the interpreter's thread switches and garbage collection for the daemon."""

import gc
import sys

from queued.processor.background.threads import BackgroundThreads

# More objects than a cycle has alive at once. Scanning those would take a tenth of its time.
_COLLECTION_THRESHOLD = 50_000
_COLLECTION_INTERVAL = 5.0


def tune(threads: BackgroundThreads) -> None:
    """Collect garbage by the clock, and not in the middle of every large batch."""
    # Neither the main thread nor the dispatch thread may keep the other waiting for long.
    sys.setswitchinterval(0.001)
    # What start-up has made is here to stay, and leaving it out makes a full collection cheap.
    gc.freeze()
    gc.set_threshold(_COLLECTION_THRESHOLD)
    threads.repeat("collector", _collect, first_after=_COLLECTION_INTERVAL)


def _collect() -> float:
    """Free the reference cycles that errors and lost connections leave."""
    gc.collect()
    return _COLLECTION_INTERVAL
