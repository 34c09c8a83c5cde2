"""Gives each start of a command a private folder, and deletes those that a killed worker left.

A folder's owner holds a lock on it, which ends with that process. So any process can tell an
abandoned folder from one in use, also across containers that share a temporary folder.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path

_PREFIX = "queued-command-"
# How long a process that has been sent SIGKILL may take to give up its locks.
_EXIT_SECONDS = 1.0


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """Create a folder that only this user can enter, and delete it after the block."""
    with contextlib.ExitStack() as locks:
        while True:
            folder = Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{os.getpid()}-")).absolute()
            # Until it is locked, another process can take it for abandoned and delete it.
            with contextlib.suppress(FileNotFoundError):
                fcntl.flock(locks.enter_context(_opened(folder)), fcntl.LOCK_EX)
                if folder.exists():
                    break
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def delete_abandoned_folders(just_killed: Collection[int] = ()) -> None:
    """Delete this user's folders whose owner is dead. `just_killed` lists owners to wait for."""
    dying = tuple(f"{_PREFIX}{pid}-" for pid in just_killed)
    give_up = time.monotonic() + _EXIT_SECONDS
    with contextlib.suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError), _opened(folder) as fd:
                is_ours = os.fstat(fd).st_uid == os.geteuid()
                if is_ours and _lock(fd, give_up if folder.name.startswith(dying) else 0):
                    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield fd
    finally:
        os.close(fd)


def _lock(fd: int, give_up: float) -> bool:
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() > give_up:
            return False
        time.sleep(0.005)
