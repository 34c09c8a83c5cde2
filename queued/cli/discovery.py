"""Imports the application's code in another process, as a worker would, to list its services.

That keeps whatever it prints out of a command's result, and a crash out of the command.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from queued.domain.services import Sources, Supervision
from queued.errors import ConfigError

T = TypeVar("T")


class KnownService(NamedTuple):
    """Describes a service that was found."""

    model: str
    target: str
    # What it declares in code.
    options: dict[str, Any]


def in_new_process(what: str, load: Callable[..., T], *arguments: object) -> T:
    """Call a function that imports `what`, and return its value or raise its ConfigError."""
    command = [sys.executable, "-P", "-m", __name__]
    call = pickle.dumps((load, arguments))
    done = subprocess.run(command, input=call, stdout=subprocess.PIPE, check=False)
    if not done.stdout:
        raise ConfigError(
            f"importing {what} ended the process (exit code {done.returncode}); "
            "look at what those modules do when they load"
        )
    answer: T | ConfigError = pickle.loads(done.stdout)
    if isinstance(answer, ConfigError):
        raise answer
    return answer


def find_services(sources: Sources, import_timeout: float) -> list[KnownService]:
    """Load the services, and call the stop hook. It is meant for `in_new_process`."""
    from queued.services.loop import await_if_needed
    from queued.services.registry import Registry, with_entry_points
    from queued.services.service import describe

    registry = Registry(with_entry_points(sources))
    try:
        registry.prepare_programs(Supervision(import_timeout))
    finally:
        registry.stop_programs()
    try:
        await_if_needed(registry.worker_stop and registry.worker_stop())
    except Exception:
        sys.excepthook(*sys.exc_info())
    found = sorted(registry.services.items())
    return [KnownService(model, describe(each.target), each.options) for model, each in found]


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)
        try:
            function, given = pickle.load(sys.stdin.buffer)
            output.write(pickle.dumps(function(*given)))
        except ConfigError as error:
            output.write(pickle.dumps(ConfigError(str(error))))
        except Exception:
            sys.excepthook(*sys.exc_info())
    sys.stdout.flush()
    os._exit(0)  # Without waiting for threads that a module has started.
