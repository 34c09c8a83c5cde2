"""Lists the services, by importing them in another process as a worker would.

That keeps whatever they print out of a command's result, and a crash out of the command.
"""

import json
import os
import subprocess
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from queued.errors import ConfigError

if TYPE_CHECKING:
    from queued.domain.services import Sources


class KnownService(NamedTuple):
    """Describes a service that was found."""

    model: str
    target: str
    # What it declares in code.
    options: dict[str, Any]


def discover_services(sources: "Sources") -> list[KnownService]:
    import pickle

    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps(sources),
        stdout=subprocess.PIPE,
        check=False,
    )
    if not done.stdout:
        raise ConfigError(
            f"importing the services ended the process (exit code {done.returncode}); "
            "look at what the modules in imports do when they load"
        )
    answer = json.loads(done.stdout)
    if isinstance(answer, str):
        raise ConfigError(answer)
    return [KnownService(*each) for each in sorted(answer)]


def _main() -> None:
    import pickle

    from queued.services.loop import await_if_needed
    from queued.services.registry import Registry, with_entry_points
    from queued.services.service import describe

    sources = with_entry_points(pickle.load(sys.stdin.buffer))
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        try:
            registry = Registry(sources)
        except ConfigError as error:
            json.dump(str(error), answer)
            return
        found = registry.services.items()
        json.dump([(model, describe(each.target), each.options) for model, each in found], answer)
    if registry.worker_stop:
        await_if_needed(registry.worker_stop())


if __name__ == "__main__":
    try:
        _main()
    except Exception:
        sys.excepthook(*sys.exc_info())
    sys.stdout.flush()
    os._exit(0)  # Without waiting for threads that a module has started.
