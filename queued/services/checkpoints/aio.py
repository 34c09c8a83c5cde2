"""Gives async services checkpoints, sleeps, waits, calls and undos that leave the loop free."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Mapping
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack, cast, overload

from queued.domain.checkpoints import SIGNAL, SLEEP
from queued.domain.new_task import ChildOptions
from queued.domain.requests import Answer, CheckpointRequest, ReadCheckpoints
from queued.parsing.times import Duration, Moment
from queued.services.around import Attempt, value_of
from queued.services.checkpoints.entries import Entry, ending_failures
from queued.services.checkpoints.guard import calling
from queued.services.checkpoints.results import picker
from queued.services.checkpoints.tracker import Operation, Tracker
from queued.services.checkpoints.turns import Turns
from queued.services.context import sync_caller

if TYPE_CHECKING:
    from queued.domain.services import AnyService, Given, Payload, Returning, ReturningLater

P = ParamSpec("P")
T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])


class MustBeAwaited(Coroutine[Any, Any, Any]):
    """Stands for a coroutine, and calls `on_dropped` if it is deleted without having been used.

    About a coroutine that is dropped without `await`, Python itself only warns.
    """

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


def _operation(method: Method) -> Method:
    """Count a method's coroutines, and make a forgotten `await` fail the task.

    The task would otherwise go on as if it had waited.
    """

    async def counted(self: "AsyncCheckpoints", args: Any, kwargs: Any) -> Any:
        self._turns.operations += 1
        try:
            if self._turns.operations > 1:
                await asyncio.sleep(0)  # One that the service has just cancelled must note that.
            return await method(self, *args, **kwargs)
        finally:
            self._turns.operations -= 1

    @wraps(method)
    def wrapper(self: "AsyncCheckpoints", /, *args: Any, **kwargs: Any) -> MustBeAwaited:
        on_dropped = partial(self._tracker.guard.not_awaited.append, method.__name__)
        return MustBeAwaited(counted(self, args, kwargs), on_dropped)

    return cast(Method, wrapper)


class AsyncCheckpoints:
    """Offers a task's records as coroutines, as `task.aio`. Several may be under way at once."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._turns = Turns(tracker, self._run)
        self._reading: asyncio.Future[Answer] | None = None
        # By name, the sync functions that are running, and the asyncio tasks in async ones.
        self._on_threads: dict[str, asyncio.Task[None]] = {}
        self._in_functions: dict[Entry, asyncio.Task[Any]] = {}

    @overload
    async def checkpoint(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @overload
    async def checkpoint(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @_operation
    async def checkpoint(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Do as `Task.checkpoint`. A function that is not async is called on a thread."""
        tracker = self._tracker
        if isinstance(name, str) and (earlier := self._on_threads.get(name)):
            await asyncio.wait([earlier])
        entry = await self._run(tracker.begin_checkpoint(name, function, asyncio.current_task()))
        try:
            while entry.was_cancelled:
                await self._turns.wait(entry)
                tracker.pass_cancel(entry)
            is_new = entry.record is None
            if is_new:
                await self._call_function(entry, function, args, kwargs)
            if is_new or entry.ended:
                await self._turns.wait(entry)
        except asyncio.CancelledError as error:
            tracker.note_cancel(entry, error)
            raise
        return tracker.deliver(entry)

    @_operation
    async def sleep(self, name: str, duration: Duration | Moment) -> None:
        """Do as `Task.sleep`."""
        await self._outcome(self._tracker.begin_wait(SLEEP, name, duration, asyncio.current_task()))

    @_operation
    async def wait_for(self, signal: str, timeout: Duration | Moment | None = None) -> Any:
        """Do as `Task.wait_for`."""
        caller = asyncio.current_task()
        return await self._outcome(self._tracker.begin_wait(SIGNAL, signal, timeout, caller))

    @overload
    async def call(
        self,
        name: str,
        model: "ReturningLater[Payload, T]",
        payload: "Given[Payload]",
        **options: Unpack[ChildOptions],
    ) -> T: ...

    @overload
    async def call(
        self,
        name: str,
        model: "Returning[Payload, T]",
        payload: "Given[Payload]",
        **options: Unpack[ChildOptions],
    ) -> T: ...

    @overload
    async def call(
        self,
        name: str,
        model: "AnyService",
        payload: object = None,
        **options: Unpack[ChildOptions],
    ) -> Any: ...

    @_operation
    async def call(self, name: str, model: Any, payload: object = None, **options: Any) -> Any:
        """Do as `Task.call`."""
        tasks, caller = [{"model": model, "payload": payload, **options}], asyncio.current_task()
        return await self._outcome(self._tracker.begin_call("call", name, tasks, picker(), caller))

    @_operation
    async def call_many(
        self, name: str, tasks: Iterable[Mapping[str, Any]], *, return_errors: bool = False
    ) -> list[Any]:
        """Do as `Task.call_many`."""
        pick, caller = picker(bool(return_errors)), asyncio.current_task()
        beginning = self._tracker.begin_call("call_many", name, tasks, pick, caller)
        outcomes: list[Any] = await self._outcome(beginning)
        return outcomes

    @_operation
    async def undo(
        self, name: str, model: Any, payload: object = None, **options: Unpack[ChildOptions]
    ) -> None:
        """Do as `Task.undo`."""
        task = {"model": model, "payload": payload, **options}
        await self._run(self._tracker.undo(name, task, asyncio.current_task()))

    async def _finish(self, raised: BaseException | None) -> None:
        """Let what the service has left under way end. Raise if something else ends the run."""
        tracker, turns = self._tracker, self._turns
        turns.is_closing = True
        if turns.has_cancelled_main and tracker.context.main:
            tracker.context.main.uncancel()
        stop = raised if isinstance(raised, asyncio.CancelledError) else None
        try:
            if isinstance(raised, Exception) and tracker.guard.ending is None:
                await turns.until_idle()
        except asyncio.CancelledError as error:
            stop = error
        stop = await self._until_no_function_runs(stop)
        turns.cancel_all()
        if turns.has_cancelled_main and stop and stop is raised and tracker.guard.ending:
            raise tracker.guard.ending from None
        if (error_or_stop := raised or stop) and tracker.failures:
            await self._run(tracker.forget(ending_failures(tracker.failures, error_or_stop)))
        if stop and stop is not raised:
            raise stop

    async def _until_no_function_runs(
        self, stop: asyncio.CancelledError | None
    ) -> asyncio.CancelledError | None:
        """Wait for the checkpoints that are under way. A cancel reaches only the async ones."""
        cancelled: set[Entry] = set()
        while self._turns.calling:
            for entry in self._in_functions.keys() - cancelled if stop else ():
                cancelled.add(entry)
                self._in_functions[entry].cancel()
            try:
                await asyncio.sleep(0.005)
            except asyncio.CancelledError as error:
                stop = error
        return stop

    async def _outcome(self, beginning: Operation[Entry]) -> Any:
        tracker = self._tracker
        entry = await self._run(beginning)
        try:
            if entry.was_cancelled:
                await self._turns.wait(entry)
                tracker.pass_cancel(entry)
            if not entry.is_over:
                await self._run(tracker.look(entry))
            await self._turns.wait(entry)
        except asyncio.CancelledError as error:
            tracker.note_cancel(entry, error)
            raise
        return tracker.deliver(entry)

    async def _call_function(self, entry: Entry, function: Any, args: Any, kwargs: Any) -> None:
        call = partial(function, *args, **kwargs)
        self._turns.calling += 1
        if inspect.iscoroutinefunction(function):
            await self._record(entry, call, on_thread=False)
            return
        # A thread cannot be cancelled, so its result is recorded even if nothing awaits it.
        whole = asyncio.create_task(self._record(entry, call, on_thread=True))
        self._on_threads[entry.name] = whole
        whole.add_done_callback(partial(self._forget_thread, entry.name))
        try:
            await asyncio.shield(whole)
        except asyncio.CancelledError:
            if entry in self._in_functions:  # The function has returned an awaitable.
                whole.cancel()
            raise

    def _forget_thread(self, name: str, whole: "asyncio.Task[None]") -> None:
        del self._on_threads[name]
        if not whole.cancelled():
            whole.exception()  # Or asyncio would log it. The guard has it too.

    async def _record(self, entry: Entry, call: Callable[[], Any], *, on_thread: bool) -> None:
        """Call a checkpoint's function, and store its result or note its failure."""
        tracker, task = self._tracker, asyncio.current_task()
        assert task
        token = calling.set((tracker.guard, entry.name))
        try:
            try:
                caller: Any = sync_caller.get() or asyncio.to_thread
                value = value_of(await caller(partial(_attempt, call))) if on_thread else call()
                if isinstance(value, Awaitable):
                    self._in_functions[entry] = task
                    value = await (value if entry.raised is None else _cancelled(value))
            except Exception as error:
                if entry.raised is None:
                    tracker.note_raised(entry, error)
                return
            finally:
                self._in_functions.pop(entry, None)
                calling.reset(token)
            await self._run(tracker.save_result(entry, value, is_awaited=entry.raised is None))
        finally:
            self._turns.calling -= 1
            self._turns.note_activity()

    async def _run(self, operation: Operation[T]) -> T:
        try:
            request = next(operation)
            while True:
                request = operation.send(await asyncio.shield(self._ask(request)))
        except StopIteration as stop:
            value: T = stop.value
            return value

    def _ask(self, request: CheckpointRequest) -> "asyncio.Future[Answer]":
        # Coroutines that begin together share one reading.
        if type(request) is ReadCheckpoints and self._reading:
            return self._reading
        answer = self._send(request)
        self._turns.asking += 1
        answer.add_done_callback(self._note_answer)
        if type(request) is ReadCheckpoints:
            self._reading = answer
        return answer

    def _note_answer(self, _: object) -> None:
        self._turns.asking -= 1
        self._turns.note_change()

    def _send(self, request: CheckpointRequest) -> "asyncio.Future[Answer]":
        channel = self._tracker.context.channel
        # A shared worker's channel has a thread that waits for all answers. Others need one each.
        if ask_on_loop := getattr(channel, "ask_on_loop", None):
            answer: asyncio.Future[Answer] = ask_on_loop(request)
            return answer
        if call := sync_caller.get():
            return asyncio.ensure_future(call(partial(channel.ask, request)))
        return asyncio.get_running_loop().run_in_executor(None, channel.ask, request)


def _attempt(call: Callable[[], Any]) -> Attempt:
    """Return what a call raises, since asyncio would put another exception in place of some."""
    try:
        return call(), None
    except Exception as error:
        return None, error


async def _cancelled(awaitable: Any) -> None:
    """Stand for an awaitable whose checkpoint was cancelled before it could begin."""
    getattr(awaitable, "close", lambda: None)()
    raise asyncio.CancelledError
