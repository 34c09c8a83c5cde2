"""Allows one processor per database and name, and proves that its predecessor is dead."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from queued.config.settings import Config
from queued.errors import ConfigError
from queued.parsing.urls import database_identity
from queued.private_files import FILE_MODE, create_lock_file

_KEPT_TOKENS = 25


class ProcessorLock:
    """Locks two files: one for the processor, and one that its guard shares."""

    def __init__(self, config: Config, name: str) -> None:
        self._name = name
        self.path = _lock_path(config, name)
        self._other_lock: FileLock | None = None
        self._lock = FileLock(self.path, fallback_to_soft=False)
        # A second lock, which the guard holds on to until the workers are dead.
        self.guard_fd = -1
        self._tokens: list[str] | None = None

    def acquire(self) -> bool:
        with self._explaining_errors():
            create_lock_file(self.path)
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                return False
            guard = self.path.with_suffix(".guard")
            self.guard_fd = os.open(guard, os.O_RDWR | os.O_CREAT, FILE_MODE)
        return True

    def also_hold(self, config: Config) -> None:
        """Take, if it is free, the lock that a processor with this configuration would try.

        It is another file if `state_dir` is inside a release folder, and there is a new release.
        """
        path = _lock_path(config, self._name)
        if self._other_lock:
            self._other_lock.release()
        if path != self.path:
            self._other_lock = FileLock(path, fallback_to_soft=False)
            # Two processors of one name still run each category in order, so go on without it.
            with contextlib.suppress(OSError, NotImplementedError):
                create_lock_file(path)
                self._other_lock.acquire(blocking=False)

    def workers_are_gone(self) -> bool:
        """Tell whether the previous holder's workers have ended. Call it until they have."""
        try:
            fcntl.flock(self.guard_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def add_token(self, token: str) -> list[str]:
        """Write down a token that is about to be registered, and return the earlier ones.

        Their processors are dead, since they held this very file. A copy of it proves nothing.
        """
        if self._tokens is None:
            self._tokens = self._read_tokens()
        earlier = self._tokens
        # Of a long run of failed attempts, the first and the latest may have been registered.
        self._write_tokens(
            [*earlier[:_KEPT_TOKENS], *earlier[_KEPT_TOKENS:][-_KEPT_TOKENS:], token]
        )
        return earlier

    def keep_only_token(self, token: str) -> None:
        self._write_tokens([token])

    def _read_tokens(self) -> list[str]:
        try:
            place, *tokens = json.loads(os.pread(self.guard_fd, 1 << 16, 0))
        except (ValueError, TypeError):
            return []
        return tokens if place == self._place() else []

    def _write_tokens(self, tokens: list[str]) -> None:
        self._tokens = tokens
        text = json.dumps([self._place(), *tokens]).encode()
        # On a full disk, a successor merely waits for the lease.
        with contextlib.suppress(OSError):
            os.pwrite(self.guard_fd, text, 0)
            os.ftruncate(self.guard_fd, len(text))
            os.fsync(self.guard_fd)

    def _place(self) -> str:
        return f"{socket.gethostname()} {os.fstat(self.guard_fd).st_ino}"

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, NotImplementedError) as error:
            raise ConfigError(
                f"cannot lock {self.path}: {getattr(error, 'strerror', None) or error}; state_dir "
                "and the files in it must be on a local disk, and writable by this user"
            ) from None


def _lock_path(config: Config, name: str) -> Path:
    key = repr((database_identity(config.url), config.schema_name, name))
    digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:12]
    stem = f"processor-{re.sub(r'[^A-Za-z0-9.]+', '-', name)[:60]}-{digest}"
    return config.state_path / f"{stem}.lock"
