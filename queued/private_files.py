"""Creates the folders and files that hold a queue's state, with no access for other users.

The group's access follows the umask. What exists already keeps its permissions.
"""

import os
from contextlib import suppress
from pathlib import Path

FILE_MODE = 0o660
_FOLDER_MODE = 0o770


def create_folder(path: Path) -> None:
    path.mkdir(_FOLDER_MODE, parents=True, exist_ok=True)


def create_lock_file(path: Path) -> None:
    """Create a lock file and its folder. Anyone who could read the file could hold the lock."""
    create_folder(path.parent)
    with suppress(FileExistsError):
        path.touch(FILE_MODE, exist_ok=False)


def create_file(path: Path, content: bytes = b"", mode: int = FILE_MODE) -> None:
    """Create a file with this content, unless it exists.

    The file gets its name after it is closed. So nobody reads half of it, and closing it cannot
    drop the locks that SQLite has taken on it in another thread.
    """
    if path.exists():
        return
    draft = path.with_name(f".queued-{os.urandom(8).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
        with suppress(FileExistsError):
            path.hardlink_to(draft)
    finally:
        draft.unlink(missing_ok=True)
