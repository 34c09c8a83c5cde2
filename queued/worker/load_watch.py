"""Says where a worker is stuck while it loads the services, and ends it in the end."""

import contextlib
import faulthandler
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path

from queued.worker.channel import ProcessorChannel
from queued.worker.protocol import LoadFailed, LoadStuck

_REPORT_AFTER = 30.0
# Code that blocks without releasing the GIL keeps our thread from running. This much later,
# faulthandler prints the stack and exits.
_BACKSTOP_SECONDS = 5.0
_FRAMES_SHOWN = 6
_OUR_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"


@contextlib.contextmanager
def watch_loading(channel: ProcessorChannel, timeout: float) -> Iterator[None]:
    """Report a block that takes long, and exit the process if it takes `timeout` seconds."""
    loaded = threading.Event()
    watcher = threading.Thread(target=_watch, args=(channel, timeout, loaded), daemon=True)
    watcher.start()
    faulthandler.dump_traceback_later(timeout + _BACKSTOP_SECONDS, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        loaded.set()
        watcher.join()


def _watch(channel: ProcessorChannel, timeout: float, loaded: threading.Event) -> None:
    if timeout > _REPORT_AFTER and not loaded.wait(_REPORT_AFTER):
        problem = f"the services have not loaded after {_REPORT_AFTER:g} s: {_where()}"
        channel.logger().error("import is stuck", reason=problem)
        channel.send_and_wake(LoadStuck(problem))
        timeout -= _REPORT_AFTER
    if not loaded.wait(timeout):
        remedy = "move what blocks out of the import, or raise import_timeout in [processor]"
        problem = f"the services did not load within import_timeout: {_where()}; {remedy}"
        channel.send_and_wake(LoadFailed(problem))
        os._exit(1)


def _where() -> str:
    """Describe the main thread's stack, from the application's first frame to its last few."""
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    places = [
        f"{frame.filename}:{frame.lineno} ({frame.line or frame.name})"
        for frame in stack
        if not frame.filename.startswith(("<", _OUR_FOLDER))
    ]
    del places[_FRAMES_SHOWN // 2 : -_FRAMES_SHOWN // 2]
    return f"stuck at {' > '.join(places)}"
