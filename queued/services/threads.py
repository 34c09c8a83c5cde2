"""Ties each thread in a worker to the task that started it, or that gave it work.

Python starts a thread with an empty context. Without this, a thread that outlived its task could
not be told from a thread of the next one.
"""

import _thread
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures.thread import _threads_queues
from functools import partial, wraps
from types import FrameType
from typing import Any

from queued.services.baseline import Baseline
from queued.services.service import Service
from queued.services.task import Task, running, task_here


def is_setting_up() -> bool:
    """Tell whether the caller is in an import, or in the constructor of a service.

    Those run once per worker, though often during a task, so what they set up is the worker's.
    """
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if code is Service._build.__code__ or code.co_filename == "<frozen importlib._bootstrap>":
            return True
        frame = frame.f_back
    return False


def tie_threads_to_tasks() -> None:
    """Make threads and thread pools inherit the current task. Call it before services load."""
    start_thread = threading.Thread.start
    start_bare_thread = _thread.start_new_thread
    submit_job: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @wraps(start_thread)
    def start(self: threading.Thread) -> None:
        if task := _owner_of_new_thread():
            run = self.run

            def run_once() -> None:
                vars(self).pop("run", None)  # It is a reference cycle.
                run()

            vars(self)["run"] = _on_behalf_of(task, run_once)
        start_thread(self)

    @wraps(start_bare_thread)
    def start_bare(function: Callable[..., Any], /, *arguments: Any) -> int:
        return start_bare_thread(_on_behalf_of(_owner_of_new_thread(), function), *arguments)

    @wraps(submit_job)
    def submit(
        self: ThreadPoolExecutor, job: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        # A subclass may send the job to another interpreter, which cannot be given a task.
        if type(self).__name__ != "InterpreterPoolExecutor":
            job = partial(job, *args, **kwargs)
            if task := _owner_of_new_thread():
                job = partial(_run_job, job)
            return submit_job(self, _on_behalf_of(task, job))
        return submit_job(self, job, *args, **kwargs)

    threading.Thread.start = start  # type: ignore[method-assign]
    _thread.start_new_thread = start_bare
    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]
    # Before Python 3.12.8, a multiprocessing child that a pool's thread has forked tries to join
    # that thread as it exits, and so exits with status 1.
    os.register_at_fork(after_in_child=_threads_queues.clear)  # type: ignore[attr-defined]


def _run_job(job: Callable[[], Any]) -> Any:
    """Run a task's job in a context of its own, because the pool's thread also serves others."""
    return Baseline().new_context().run(job)


def _owner_of_new_thread() -> Task | None:
    task = task_here()
    return None if task is None or is_setting_up() else task


def _on_behalf_of(task: Task | None, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        # It stays set for a future's callbacks, which a pool's thread calls after the job.
        running.set(task)
        return function(*args, **kwargs)

    return call
