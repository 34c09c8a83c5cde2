"""The record that producers and services keep of what they did. It owes nothing to queued.

Every line is one append to one file, so the order of the lines is the order of the events.
"""

import json
import os
from functools import cache

VARIABLE = "CHAOS_JOURNAL"


@cache
def _file():
    return os.open(os.environ[VARIABLE], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)


def write(*fields):
    os.write(_file(), json.dumps(fields, separators=(",", ":")).encode() + b"\n")


def read(path):
    with path.open() as lines:
        # A kill can cut a long line short, but services write only short ones.
        return [json.loads(line) for line in lines]
