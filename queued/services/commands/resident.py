"""Runs services in programs that stay alive from one task to the next.

A program is started and replaced only between tasks, so its boot uses no task's timeout or trial.

Under a prefix, nobody knows a model's hooks before the program has met that model. So a program
says at its start which hooks its services may have, and narrows that for each model that it meets.
To run a hook that a service lacks costs only time.
"""

import logging
from threading import Lock
from time import monotonic
from typing import Any

from queued.domain.execution import RUN, NotStarted
from queued.domain.services import ServiceSource, Supervision
from queued.errors import ConfigError, Fail, InvalidInput
from queued.services.chunks import chunk_of
from queued.services.commands import lines
from queued.services.commands.folder import delete_abandoned_folders
from queued.services.commands.program import (
    cannot_start,
    command_name,
    how_it_ended,
    log_printed,
    streams_of,
    with_printed,
)
from queued.services.commands.resident_process import Exited, ResidentProcess
from queued.services.commands.resident_step import ResidentStep, checked_hooks
from queued.services.commands.streams import CommandStreams
from queued.services.service import ListsItsSteps
from queued.services.task import Task, context_of

_log = logging.getLogger(__name__)


class ResidentProgram:
    """Keeps one process of a command ready, for all the services that name that command."""

    def __init__(self, source: ServiceSource, folder: str) -> None:
        assert source.command and source.max_tasks
        # The hooks that any of its services may have.
        self.hooks: list[str] = []
        self._arguments = source.command
        self._env = source.env
        self._max_tasks = source.max_tasks
        self._folder = folder
        self._supervision = Supervision(0)
        self._lock = Lock()
        self._process: ResidentProcess | None = None
        self._is_spent = True
        self._served = 0
        self._hooks_by_model: dict[str, list[str]] = {}
        delete_abandoned_folders()

    def __str__(self) -> str:
        return f"resident {command_name(self._arguments)}"

    def is_for(self, source: ServiceSource) -> bool:
        wanted = source.command, source.env, source.max_tasks
        return wanted == (self._arguments, self._env, self._max_tasks)

    def prepare(self, supervision: Supervision) -> None:
        """Have a process ready for a task, or raise ConfigError."""
        with self._lock:
            self._supervision = supervision
            process, most = self._process, supervision.max_memory
            is_usable = process and not self._is_spent and process.exit_code is None
            if not is_usable or (most and self._served and process and process.memory() > most):
                self._replace()

    def stop(self) -> None:
        process, self._process, self._is_spent = self._process, None, True
        if process:
            streams = _unreported_streams()
            process.stop(streams)
            self._log_printed(streams, "after its last task")

    def run(self, task: Task, takes_chunks: bool) -> Any:
        """Run a task's step. Raises NotStarted if a new process is needed for that."""
        if task.step != RUN and task.step not in self._hooks_by_model.get(task.model, self.hooks):
            return None
        tasks = chunk_of(task).arguments(lambda each: each) if context_of(task).members else [task]
        with self._lock:
            try:
                return self._run(tasks, takes_chunks)
            except NotStarted:
                if context_of(task).caller is None:
                    raise
            # An application's own process has no worker that could hand the task back.
            self._replace()
            return self._run(tasks, takes_chunks)

    def _run(self, tasks: list[Task], takes_chunks: bool) -> Any:
        process = self._process
        if process is None or self._is_spent:
            raise NotStarted
        streams = streams_of(tasks[0])
        step = ResidentStep(process, streams, tasks, _refuse if takes_chunks else self._note_hooks)
        was_used, self._is_spent = self._served > 0, True
        self._served += len(tasks)
        try:
            outcome = step.run()
            is_full = self._served >= self._max_tasks
            self._is_spent = is_full or step.is_last or process.has_unread_output
        except (Exited, InvalidInput) as problem:
            outcome = lines.CommandFailed(self._describe(process, problem))
            process.kill()
            if not step.has_begun and process.has_unread_input():
                if was_used:
                    raise NotStarted from None
                outcome = lines.CommandFailed(f"{outcome}; it had not read its task")
        streams.report()
        if streams.has_printed:
            log_printed(
                tasks[0], streams.tails(), outcome if isinstance(outcome, Exception) else None
            )
        if isinstance(outcome, BaseException):
            raise with_printed(outcome, streams) if isinstance(outcome, Exception) else outcome
        return outcome

    def _describe(self, process: ResidentProcess, problem: Exception) -> str:
        if isinstance(problem, Exited):
            return f"the {self} {how_it_ended(process.exit_code or 0)}"
        return f"the {self} wrote a line to QUEUED_OUTPUT that is not valid: {problem}"

    def _note_hooks(self, model: str, hooks: list[str]) -> None:
        if extra := set(hooks) - set(self.hooks):
            raise InvalidInput(f"the ready line did not list the hook {min(extra)}; add it there")
        self._hooks_by_model[model] = hooks
        self._supervision.on_hooks(model, hooks)

    def _replace(self) -> None:
        self.stop()
        try:
            process = ResidentProcess(self._arguments, self._folder, self._env)
        except OSError as error:
            raise ConfigError(cannot_start(self._arguments, error)) from None
        streams = _unreported_streams()
        try:
            self.hooks = _hooks_in(self._wait_for_first_line(process, streams))
        except BaseException as error:
            if isinstance(error, TimeoutError):
                problem = f"the {self} was not ready within import_timeout"
            elif isinstance(error, Exited | InvalidInput):
                problem = f"before it was ready, {self._describe(process, error)}"
            else:
                problem = ""
            process.kill()
            process.stop(streams)
            if not problem:
                raise
            raise ConfigError(_with_cause(problem, streams)) from None
        self._log_printed(streams, "before it was ready")
        self._process, self._is_spent, self._served = process, False, 0
        self._hooks_by_model.clear()

    def _wait_for_first_line(self, process: ResidentProcess, streams: CommandStreams) -> bytearray:
        began, supervision = monotonic(), self._supervision
        if supervision.on_slow and supervision.slow_after < supervision.timeout:
            try:
                return process.receive(streams, began + supervision.slow_after)
            except TimeoutError:
                problem = f"the {self} is not ready after {supervision.slow_after:g} s"
                supervision.on_slow(_with_cause(problem, streams))
        return process.receive(streams, began + supervision.timeout)

    def _log_printed(self, streams: CommandStreams, when: str) -> None:
        if printed := streams.printed():
            _log.warning("the %s printed this %s: %s", self, when, printed)


class ResidentCommand(ListsItsSteps):
    """Is the target of a service that a resident program runs."""

    def __init__(self, program: ResidentProgram, takes_chunks: bool) -> None:
        self._program = program
        self._takes_chunks = takes_chunks

    def __str__(self) -> str:
        return str(self._program)

    @property
    def steps(self) -> list[str]:  # type: ignore[override]
        return [] if self._takes_chunks else self._program.hooks

    def execute(self, task: Task) -> Any:
        return self._program.run(task, self._takes_chunks)

    def child_tasks_completed(self, task: Task) -> Any:
        return None if self._takes_chunks else self.execute(task)

    cleanup = child_tasks_completed


def _hooks_in(first_line: bytearray) -> list[str]:
    ready = lines.call_in(lines.parse(first_line), ["ready"])[1]
    if ready is not True and not (isinstance(ready, dict) and ready.keys() == {"hooks"}):
        raise InvalidInput('ready takes true, or {"hooks": [...]}')
    return [] if ready is True else checked_hooks(ready["hooks"])


def _refuse(model: str, hooks: list[str]) -> None:
    if hooks:
        raise Fail(f"{model} has hooks, which a command with chunk cannot have; remove either")


def _with_cause(problem: str, streams: CommandStreams) -> str:
    if printed := streams.printed():
        return f"{problem}: {printed}"
    return f'{problem}; it must write {{"ready": true}} to QUEUED_OUTPUT, as Queued\\serve() does'


def _unreported_streams() -> CommandStreams:
    return CommandStreams(lambda name, data: None)
