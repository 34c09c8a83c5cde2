"""Takes the lock and runs the daemon. Little is imported until the lock is ours."""

import os
import signal
from collections.abc import Callable
from time import monotonic

from queued.config.settings import Config
from queued.logs import make_logger
from queued.processor.event_loop import EventLoop
from queued.processor.lock import ProcessorLock
from queued.processor.settings import Options
from queued.processor.systemd import Systemd

_STANDBY_INTERVAL = 0.2
_GUARD_INTERVAL = 0.01
_GUARD_TIMEOUT = 5.0


def run_processor(config: Config, reread: Callable[[], Config], options: Options) -> bool:
    """Run the daemon until it stops. Returns False if another processor has the lock."""
    _fill_standard_descriptors()
    loop = EventLoop()
    systemd = Systemd()
    lock = ProcessorLock(config, options.name)
    stops: list[bool] = []
    for number in signal.SIGTERM, signal.SIGINT:
        loop.on_signal(number, lambda: stops.append(True))
    loop.on_signal(signal.SIGHUP, lambda: None)

    def wait_until(condition: Callable[[], bool], interval: float, until: float) -> bool:
        while not condition():
            if stops or (now := monotonic()) > until:
                return False
            loop.wait(min(systemd.ping(now), now + interval))
        return True

    def has_both_locks() -> bool:
        return (lock.guard_fd >= 0 or lock.acquire()) and lock.workers_are_gone()

    deadline = monotonic() + _GUARD_TIMEOUT
    if not (lock.acquire() and wait_until(lock.workers_are_gone, _GUARD_INTERVAL, deadline)):
        if not options.wait_for_lock:
            return bool(stops)
        make_logger(quiet=options.quiet).info("waiting for the lock", lock=str(lock.path))
        systemd.say("READY=1")
        if not wait_until(has_both_locks, _STANDBY_INTERVAL, float("inf")):
            return True
        config = reread()

    from queued.processor.daemon import Daemon

    daemon = Daemon(config, reread, options, loop, systemd, lock)
    # Handle what was signalled before the daemon took the handlers over.
    loop.wait(0)
    if stops:
        daemon.stop()
    daemon.run()
    return True


def _fill_standard_descriptors() -> None:
    """Open any that is closed, or a lock or a worker's socket would take its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
