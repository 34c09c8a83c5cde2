"""Watches a project's files for `queue processor --reload`."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from importlib.util import cache_from_source
from pathlib import Path
from threading import Event, Thread
from typing import Any

from queued.errors import ConfigError

_TICK_MILLISECONDS = 100


@contextlib.contextmanager
def watching(
    folder: Path, config_file: Path | None, reload: Callable[[], None], log: Any
) -> Iterator[None]:
    """Call `reload`, from a thread, when a Python file or the configuration file changes."""
    try:
        import watchfiles
    except ImportError:
        raise ConfigError("--reload needs watchfiles: pip install 'queued[reload]'") from None

    folder = folder.resolve()
    config_path = config_file and str(folder / config_file.name)
    is_python = watchfiles.PythonFilter()
    environment = Path(sys.prefix).resolve()

    def matters(change: watchfiles.Change, path: str) -> bool:
        if folder in environment.parents and Path(path).is_relative_to(environment):
            return False
        # Relative, or a project inside a folder with an ignored name would be ignored whole.
        return path == config_path or is_python(change, os.path.relpath(path, folder))

    has_begun, stopped = Event(), Event()

    def watch() -> None:
        try:
            for changes in watchfiles.watch(
                folder,
                watch_filter=matters,
                stop_event=stopped,
                rust_timeout=_TICK_MILLISECONDS,
                yield_on_timeout=True,
                ignore_permission_denied=True,
            ):
                has_begun.set()
                if paths := sorted({path for _, path in changes}):
                    _forget_bytecode(paths)
                    log.info("files changed", files=[os.path.relpath(p, folder) for p in paths])
                    reload()
        except (OSError, RuntimeError) as error:
            log.error("cannot watch files, so edits need a SIGHUP", reason=str(error))
        finally:
            has_begun.set()

    thread = Thread(target=watch, name="file watcher", daemon=True)
    thread.start()
    has_begun.wait()  # An edit that comes after the services have loaded must not be missed.
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def _forget_bytecode(paths: list[str]) -> None:
    """Delete cached bytecode, which Python would trust after a second edit within one second."""
    for path in paths:
        with contextlib.suppress(OSError):
            os.remove(cache_from_source(path))
