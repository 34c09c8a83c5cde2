"""Kills a processor's workers if it dies, or is suspended until its lease runs out.

This is the guard process. It runs as a script, and imports nothing from queued until the workers
are dead. On stdin it is told "+PID MARK" and "-PID" for each worker, and "=INSTANT" for how long
they may live.
"""

import contextlib
import os
import resource
import select
import signal
import sys
import time
from collections.abc import Callable

# Linux does not enforce this limit, so it is free to carry a number. Every descendant inherits it,
# even one that has left its session, lost its parent and cleared its environment.
_RLIMIT_LOCKS = 10


def mark_worker(leader: int) -> int:
    """Mark a new worker on Linux, so that `kill_worker` can find all that it is going to start.

    The mark is random, since a detached program can outlive its worker until that id is reused.
    """
    mark = int.from_bytes(os.urandom(7))
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):
            hard = resource.prlimit(leader, _RLIMIT_LOCKS)[1]
            resource.prlimit(leader, _RLIMIT_LOCKS, (mark, hard))
    return mark


def _marked(mark: int) -> set[int]:
    """Return the processes that have a worker's mark."""
    found = set()
    if sys.platform == "linux":
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if resource.prlimit(pid, _RLIMIT_LOCKS)[0] == mark:
                    found.add(pid)
    return found


def with_descendants(pids: set[int]) -> set[int]:
    import psutil

    descendants: set[int] = set()
    for pid in pids:
        if pid not in descendants:
            with contextlib.suppress(psutil.Error):
                descendants.update(each.pid for each in psutil.Process(pid).children(True))
    return pids | descendants


def kill_all(find: Callable[[], set[int]]) -> None:
    """Kill the processes that `find` returns, and any that they start meanwhile."""
    suspended: set[int] = set()
    try:
        # A suspended process starts no other, so the search comes to an end.
        while found := find() - suspended:
            if not sum(_send(pid, signal.SIGSTOP) for pid in found):
                break
            suspended |= found
    finally:
        for pid in suspended:
            _send(pid, signal.SIGKILL)


def _send(pid: int, number: int) -> bool:
    """Signal a process or, by a negative id, a group. False if it has gone or is another user's."""
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def kill_worker(leader: int, mark: int) -> None:
    """Kill a worker with all that it started, even what has left its process group."""
    _send(-leader, signal.SIGSTOP)
    try:
        kill_all(lambda: with_descendants({leader}))
    finally:
        _send(-leader, signal.SIGKILL)
        with contextlib.suppress(OSError):
            kill_all(lambda: _marked(mark))


def kill_workers(leaders: dict[int, int]) -> None:
    """Kill these workers, which are given with their marks, and forget them."""
    # Stop them all first, because finding each one's descendants takes a moment.
    for leader in leaders:
        _send(-leader, signal.SIGSTOP)
    while leaders:
        kill_worker(*leaders.popitem())


def kill_orphans(leaders: dict[int, int]) -> None:
    """Kill the workers of a processor that has died, and delete their commands' files."""
    if leaders:
        kill_workers(dict(leaders))
        from queued.services.commands.folder import delete_abandoned_folders

        delete_abandoned_folders(just_killed=leaders)


def main() -> None:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    leaders: dict[int, int] = {}
    until = None
    unread = b""
    while True:
        if not select.select([0], [], [], until and max(0, until - time.monotonic()))[0]:
            kill_workers(leaders)
            until = None
            continue
        if not (chunk := os.read(0, 4096)):
            return kill_orphans(leaders)
        *commands, unread = (unread + chunk).split(b"\n")
        for command in commands:
            if command.startswith(b"="):
                until = float(command[1:])
            elif command.startswith(b"+"):
                leader, mark = map(int, command[1:].split())
                leaders[leader] = mark
            else:
                leaders.pop(int(command[1:]), None)


if __name__ == "__main__":
    main()
