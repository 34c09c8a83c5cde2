"""Takes the lock and runs the daemon. Little is imported until the lock is ours."""

import os
import signal
from collections.abc import Callable
from time import monotonic

from queued.errors import QueuedError
from queued.logs import make_logger
from queued.processor.deploy.lock import ProcessorLock
from queued.processor.deploy.release import Release, package_checksum
from queued.processor.deploy.systemd import Systemd
from queued.processor.event_loop import EventLoop
from queued.processor.settings import Options

_STANDBY_INTERVAL = 0.2
_GUARD_INTERVAL = 0.01
_GUARD_TIMEOUT = 5.0


def run_processor(release: Release, options: Options) -> bool:
    """Run the daemon until it stops. Returns False if another processor has the lock."""
    _fill_standard_descriptors()
    loop = EventLoop()
    systemd = Systemd()
    config = release.load_config()
    lock = ProcessorLock(config, options.name)
    stops: list[bool] = []
    early_reloads: list[bool] = []
    is_standing_by = False
    for number in signal.SIGTERM, signal.SIGINT:
        loop.on_signal(number, lambda: stops.append(True))
    loop.on_signal(
        signal.SIGHUP, lambda: skip_reload() if is_standing_by else early_reloads.append(True)
    )

    def wait_until(condition: Callable[[], bool], interval: float, until: float) -> bool:
        while not condition():
            if stops or (now := monotonic()) > until:
                return False
            loop.wait(min(systemd.ping(now), now + interval))
        return True

    def skip_reload() -> None:
        """Answer systemd. A processor that stands by reads everything anew once it has the lock."""
        systemd.say_reloading()
        systemd.say("READY=1")

    def has_both_locks() -> bool:
        return (lock.guard_fd >= 0 or lock.acquire()) and lock.workers_are_gone()

    deadline = monotonic() + _GUARD_TIMEOUT
    if not (lock.acquire() and wait_until(lock.workers_are_gone, _GUARD_INTERVAL, deadline)):
        if not options.wait_for_lock:
            return bool(stops)
        make_logger(quiet=options.quiet).info("waiting for the lock", lock=str(lock.path))
        checksum = package_checksum()
        is_standing_by = True
        systemd.say("READY=1")
        if not wait_until(has_both_locks, _STANDBY_INTERVAL, float("inf")):
            return True
        is_standing_by = False
        left, release = release, release.latest()
        release.enter(left)
        config = release.load_config()
        if package_checksum() != checksum:
            raise QueuedError("queued was upgraded while this processor stood by; start it again")
        lock.also_hold(config)

    from queued.processor.daemon import Daemon

    daemon = Daemon(config, release, options, loop, systemd, lock)
    # Handle what was signalled before the daemon took the handlers over.
    loop.wait(0)
    if stops:
        daemon.stop()
    elif early_reloads:  # The link may have been switched since it was read.
        signal.raise_signal(signal.SIGHUP)
    if not options.reload:
        daemon.run()
        return True
    from queued.processor.deploy.file_watcher import watching

    with watching(
        config.folder, config.file, daemon.ask_to_reload, make_logger(quiet=options.quiet)
    ):
        daemon.run()
    return True


def _fill_standard_descriptors() -> None:
    """Open any that is closed, or a lock or a worker's socket would take its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
