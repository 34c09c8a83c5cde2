"""Kills a processor's workers if it dies, or is suspended until its lease runs out.

This is the guard process. It runs as a script, and imports nothing from queued. On stdin it is told
"+PID" and "-PID" for each worker, and "=INSTANT" for how long they may live.
"""

import contextlib
import os
import select
import signal
import time


def end_group(leader: int) -> None:
    """Kill a worker with all that it started, even what has left its process group."""
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGSTOP)
    try:
        import psutil

        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(leader).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
    finally:
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)


def end_groups(leaders: set[int]) -> None:
    # Stop them all first, because finding each one's descendants takes a moment.
    for leader in leaders:
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGSTOP)
    while leaders:
        end_group(leaders.pop())


def main() -> None:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    leaders: set[int] = set()
    until = None
    unread = b""
    while True:
        if not select.select([0], [], [], until and max(0, until - time.monotonic()))[0]:
            end_groups(leaders)
            until = None
            continue
        if not (chunk := os.read(0, 4096)):
            return end_groups(leaders)
        *commands, unread = (unread + chunk).split(b"\n")
        for command in commands:
            if command.startswith(b"="):
                until = float(command[1:])
            elif command.startswith(b"+"):
                leaders.add(int(command[1:]))
            else:
                leaders.discard(int(command[1:]))


if __name__ == "__main__":
    main()
