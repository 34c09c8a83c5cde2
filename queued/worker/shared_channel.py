"""Connects the tasks of a shared worker to the processor."""

import asyncio
import contextlib
from functools import partial
from queue import SimpleQueue
from typing import Any

from queued.domain.requests import Request
from queued.worker.channel import ProcessorChannel


class SharedChannel:
    """Hands each answer straight to the thread or the coroutine that waits for it.

    It relies on the worker's thread that is always reading the socket.
    """

    def __init__(self, channel: ProcessorChannel) -> None:
        self.update = channel.update
        self.flush = channel.flush
        self.report_output = channel.report_output
        self.logger = channel.logger
        self._channel = channel

    def ask(self, request: Request) -> Any:
        answers: SimpleQueue[Any] = SimpleQueue()
        self._channel.ask_then(request, answers.put)
        return answers.get()

    def ask_on_loop(self, request: Request) -> "asyncio.Future[Any]":
        future = asyncio.get_running_loop().create_future()
        self._channel.ask_then(request, partial(_pass_to_loop, future))
        return future


def _pass_to_loop(future: "asyncio.Future[Any]", answer: Any) -> None:
    with contextlib.suppress(RuntimeError):  # It was a service's own loop, which has closed.
        future.get_loop().call_soon_threadsafe(_set_result, future, answer)


def _set_result(future: "asyncio.Future[Any]", answer: Any) -> None:
    if not future.cancelled():
        future.set_result(answer)
