"""Notices a coroutine that is dropped without `await`, about which Python itself only warns."""

from collections.abc import Callable, Coroutine, Generator
from typing import Any


class MustBeAwaited(Coroutine[Any, Any, Any]):
    """Stands for a coroutine, and calls `on_dropped` if it is deleted without having been used."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any], on_dropped: Callable[[], None]) -> None:
        self._coroutine = coroutine
        self._on_dropped = on_dropped
        self._is_used = False

    def __await__(self) -> Generator[Any, None, Any]:
        return self._use().__await__()

    def send(self, value: Any) -> Any:
        return self._use().send(value)

    def throw(self, *error: Any) -> Any:
        return self._use().throw(*error)

    def close(self) -> None:
        self._use().close()

    def __del__(self) -> None:
        if not self._is_used:
            self._on_dropped()

    def _use(self) -> Coroutine[Any, Any, Any]:
        self._is_used = True
        return self._coroutine
