"""Waiting on conditions."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(
    condition: Callable[[], T], what: str = "", *, timeout: float = 30, interval: float = 0.02
) -> T:
    """Return the first true value of `condition`, or fail after `timeout` seconds."""
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > give_up:
            raise AssertionError(f"waited {timeout} s for {what or 'the condition'}")
        time.sleep(interval)
    return value
