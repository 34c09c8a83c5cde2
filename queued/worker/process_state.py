"""Keeps what a task has changed in its process, and the threads that it started, from the next."""

import _thread
import contextlib
import faulthandler
import io
import locale
import logging
import os
import random
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures.thread import _threads_queues
from functools import partial, wraps
from signal import ITIMER_REAL, setitimer
from types import FrameType
from typing import Any

from queued.domain.task_log import STREAMS
from queued.services.baseline import Baseline
from queued.services.context import running
from queued.services.log_capture import CapturedOutput
from queued.services.service import Service
from queued.services.task import Task, context_here, task_here

_STREAMS = {"stdin": 0, "stdout": 1, "stderr": 2}
# A task as quick as this has run no program, and would be slowed by further system calls.
_QUICK_SECONDS = 0.0001

Undo = Callable[[], object]


class ProcessState:
    """Restores the state that a worker had once its services were loaded."""

    def __init__(self, settings: "SettingsJournal") -> None:
        self._settings = settings
        self._copies = [(os.dup(fd), fd) for fd in _STREAMS.values()]
        self._folder = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
        self._streams = open_standard_streams()
        settings.is_recording = True

    def restore(self, duration: float) -> bool:
        """Restore the state after a task of this duration. Return False if that is not possible."""
        try:
            if duration > _QUICK_SECONDS:
                self.restore_untracked()
            if self._settings.changes:
                self._settings.undo()
            os.fchdir(self._folder)
            if not self._flush_streams():
                self._restore_descriptors()
                # This may close a descriptor, if it drops a file that the task has opened on it.
                self._streams = open_standard_streams()
            self._restore_descriptors()
        except (OSError, ValueError):
            return False
        return True

    def restore_untracked(self) -> None:
        """Undo what C code or another program may have changed. Call it after each batch."""
        setitimer(ITIMER_REAL, 0)
        # The processor and all workers share this flag.
        with contextlib.suppress(OSError):
            for copy, _ in self._copies[1:]:
                os.set_blocking(copy, True)

    def _flush_streams(self) -> bool:
        """Flush the output. Return False if a stream was replaced, closed or reconfigured."""
        stdin, stdout, stderr = self._streams
        try:
            stdout.flush()
            return (
                sys.stdin is stdin
                and sys.stdout is stdout
                and sys.stderr is stderr
                and not (stdin.closed or stderr.closed)
                and stdout.errors == stderr.errors == "backslashreplace"
            )
        except (OSError, ValueError, AttributeError):
            return False

    def _restore_descriptors(self) -> None:
        """Restore descriptors 0 to 2, which is cheaper than any portable check of them."""
        for copy, fd in self._copies:
            os.dup2(copy, fd)


def open_standard_streams() -> tuple[Any, ...]:
    """Set stdin, stdout and stderr to new streams that are line-buffered and take any text."""
    streams = [open(0, encoding="utf-8", errors="backslashreplace", closefd=False)]  # noqa: SIM115
    for name in STREAMS:
        # Each write goes through at once, in the thread and the context of the task that made it.
        output = CapturedOutput(_STREAMS[name], name, context_here)
        options = {"line_buffering": True, "write_through": True}
        streams.append(io.TextIOWrapper(output, "utf-8", "backslashreplace", None, **options))
        vars(streams[-1])["mode"] = "w"
    for name, stream in zip(_STREAMS, streams, strict=True):
        setattr(sys, name, stream)
    return tuple(streams)


class SettingsJournal:
    """Wraps the functions that change a setting of the process, and records how to undo each.

    Reading every setting after every task would cost more than a quick task does. It would also
    undo what a service's constructor or a late import has set up for good. Create it before the
    services load, since they may import those functions by name.
    """

    def __init__(self) -> None:
        self.is_recording = False
        # How to undo the first change of each setting.
        self.changes: dict[tuple[object, ...], Undo] = {}
        self._watch(os, "putenv", _save_variable, key=os.fsencode)
        self._watch(os, "unsetenv", _save_variable, key=os.fsencode)
        # From Python 3.15, os.environ.clear would empty it in one call that bypasses unsetenv.
        type(os.environ).clear = MutableMapping.clear  # type: ignore[method-assign]
        self._watch(os, "umask", partial(_save_umask, os.umask))
        self._watch(os, "nice", _save_priority)
        self._watch(os, "setpriority", _save_priority)
        # signal.signal calls into this module.
        self._watch(sys.modules["_signal"], "signal", _save_handler, key=int)
        self._watch(signal, "pthread_sigmask", partial(_save_mask, signal.pthread_sigmask))
        self._watch(signal, "setitimer", _save_timer, key=int)
        self._watch(signal, "alarm", _save_alarm)
        self._watch(faulthandler, "dump_traceback_later", _save_watchdog)
        self._watch(resource, "setrlimit", _save_limit, key=int)
        self._watch(locale, "setlocale", _save_locale)
        self._watch(random, "seed", partial(_save_value, random.getstate, random.setstate))
        for module, name, read in (
            (socket, "setdefaulttimeout", socket.getdefaulttimeout),
            (sys, "setrecursionlimit", sys.getrecursionlimit),
            (logging, "disable", lambda: logging.root.manager.disable),
        ):
            self._watch(module, name, partial(_save_value, read, getattr(module, name)))

    def undo(self) -> None:
        """Undo the changes. Timers go first and handlers last, so that no signal goes unhandled."""
        order: dict[object, int] = {_save_alarm: 0, _save_timer: 0, _save_handler: 2}
        changes = sorted(self.changes.copy().items(), key=lambda item: order.get(item[0][0], 1))
        self.is_recording = False
        try:
            for _, undo in changes:
                undo()
        finally:
            self.changes.clear()
            self.is_recording = True

    def _watch(
        self,
        module: Any,
        name: str,
        save: Callable[..., Undo],
        key: Callable[[Any], object] | None = None,
    ) -> None:
        """Wrap a function. With `key`, its first argument says which of many settings it sets."""
        original = getattr(module, name)

        @wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self.is_recording:
                # These mean that there is nothing to save. The original reports bad arguments.
                with contextlib.suppress(TypeError, ValueError, IndexError, OSError):
                    which = (key(args[0]),) if key else ()
                    if _is_setting_up():
                        self.changes.pop((save, *which), None)
                    elif (save, *which) not in self.changes:
                        self.changes[save, *which] = save(*which)
            return original(*args, **kwargs)

        watched.__module__ = module.__name__  # pickle finds a function by this.
        setattr(module, name, watched)


def _save_variable(name: bytes) -> Undo:
    value = os.environb.get(name)

    def undo() -> None:
        if value is not None:
            os.environb[name] = value
        elif os.environb.pop(name, None) is None and name and not {*name} & {*b"=\0"}:
            os.unsetenv(name)  # It was set by os.putenv, which bypasses os.environ.
        if name == b"TZ":
            time.tzset()

    return undo


def _save_umask(umask: Callable[[int], int]) -> Undo:
    previous = umask(0o077)
    umask(previous)
    return partial(umask, previous)


def _save_priority() -> Undo:
    return partial(os.setpriority, os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, 0))


def _save_handler(number: int) -> Undo:
    handler = signal.getsignal(number)

    def undo() -> None:
        # None stands for a handler that C code has installed, which Python cannot put back.
        if signal.getsignal(number) != handler:
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    return undo


def _save_mask(sigmask: Callable[[int, Any], Any]) -> Undo:
    if threading.current_thread() is not threading.main_thread():
        raise ValueError("each thread has a mask of its own")
    blocked = sigmask(signal.SIG_BLOCK, ())

    def undo() -> None:
        # A signal that the task has blocked would be delivered as soon as the mask is lifted.
        for number in signal.sigpending() - blocked:
            signal.sigwait([number])
        sigmask(signal.SIG_SETMASK, blocked)

    return undo


def _save_timer(which: int) -> Undo:
    # The real-time timer is always cancelled, but a profiler may have set another for good.
    return partial(setitimer, which, *((0,) if which == ITIMER_REAL else signal.getitimer(which)))


def _save_alarm() -> Undo:
    return _save_timer(ITIMER_REAL)


def _save_watchdog() -> Undo:
    return faulthandler.cancel_dump_traceback_later


def _save_limit(which: int) -> Undo:
    return partial(resource.setrlimit, which, resource.getrlimit(which))


def _save_value(read: Callable[[], Any], write: Callable[[Any], object]) -> Undo:
    return partial(write, read())


def _save_locale() -> Undo:
    return partial(locale.setlocale, locale.LC_ALL, sys.modules["_locale"].setlocale(locale.LC_ALL))


def _is_setting_up() -> bool:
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
    """Tie each thread to the task that started it, or gave it work. Call it before services load.

    Python starts a thread with an empty context. Without this, a thread that outlived its task
    could not be told from a thread of the next one.
    """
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
    return None if task is None or _is_setting_up() else task


def _on_behalf_of(task: Task | None, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        # It stays set for a future's callbacks, which a pool's thread calls after the job.
        running.set(task)
        return function(*args, **kwargs)

    return call
