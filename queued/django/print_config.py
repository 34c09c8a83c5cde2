"""Writes the pickled configuration, or why there is none, for a processor."""

import os
import pickle
import sys

from queued.django.settings import read_config
from queued.errors import ConfigError


def _answer() -> object:
    try:
        return read_config()
    except ConfigError as error:
        return str(error)
    except Exception as error:
        return f"cannot load Django's settings: {type(error).__name__}: {error}"


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # The settings may print.
        pickle.dump(_answer(), output)
    sys.stdout.flush()
    os._exit(0)  # Without waiting for threads that the settings have started.
