"""The guard: ends a processor's workers when it dies, or is stopped until its lease runs out.

It runs as a script, with nothing of ours imported. On stdin it is told "+PID" and "-PID" for each
worker, and "=INSTANT" for how long they may live.
"""

import contextlib
import os
import select
import signal
import time


def end_group(leader: int) -> None:
    """Kill a worker with all that it started, also what has left its process group."""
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
    # All stop at once; finding their descendants takes a moment each.
    for leader in leaders:
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGSTOP)
    while leaders:
        end_group(leaders.pop())


def main() -> None:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    leaders: set[int] = set()
    until, unread = None, b""
    while True:
        if not select.select([0], [], [], until and max(0, until - time.monotonic()))[0]:
            end_groups(leaders)
            until = None
            continue
        if not (chunk := os.read(0, 4096)):
            return end_groups(leaders)
        *orders, unread = (unread + chunk).split(b"\n")
        for order in orders:
            if order.startswith(b"="):
                until = float(order[1:])
            elif order.startswith(b"+"):
                leaders.add(int(order[1:]))
            else:
                leaders.discard(int(order[1:]))


if __name__ == "__main__":
    main()
