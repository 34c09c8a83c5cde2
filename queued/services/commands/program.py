"""Runs another program as a service."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Any

from queued.domain.execution import CLEANUP, RUN, Snooze
from queued.domain.requests import PRINTED_HEADING
from queued.domain.task import PUBLIC_COLUMNS
from queued.domain.task_log import Logged
from queued.errors import Fail, InvalidInput
from queued.payloads.exact_numbers import dumps
from queued.payloads.values import VERBATIM, Unstorable, dump_json, load_json, load_object
from queued.services.chunks import chunk_of
from queued.services.commands.folder import delete_abandoned_folders, private_folder
from queued.services.commands.lines import CommandFailed
from queued.services.commands.output import CommandOutput
from queued.services.commands.streams import CommandStreams
from queued.services.log_capture import not_kept
from queued.services.service import ListsItsSteps
from queued.services.task import Task, context_of, named_logger

# A shared worker starts each command through this, so that it can kill that command alone.
command_starter: ContextVar[Callable[..., subprocess.Popen[bytes] | None] | None] = ContextVar(
    "queued.command_starter", default=None
)


class MissingSteps(Fail):
    """Fails a task whose hook is due, although its command is not configured to have hooks."""


class Command(ListsItsSteps):
    """Starts a program for each step, with the payload on stdin and the result on stdout.

    It keeps nothing about a task, so several threads can use it at once.
    """

    def __init__(
        self,
        arguments: list[str],
        folder: str,
        steps: Iterable[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._arguments = arguments
        self._folder = folder
        self._env = dict(env or {})
        self.steps = list(steps)
        delete_abandoned_folders()

    def __str__(self) -> str:
        return command_name(self._arguments)

    def execute(self, task: Task) -> Any:
        columns = describe_task(task)
        if columns["payload"]:
            columns["payload"] = load_object(context_of(task).row.payload, "payload", VERBATIM)
        text = (
            f"[{','.join(chunk_of(task).arguments(payload_text))}]"
            if context_of(task).members
            else payload_text(task)
        )
        payload = f"{text}\n".encode()
        with self._files(columns) as (task_file, output_file):
            output = CommandOutput(output_file, task)
            channel = context_of(task).channel

            def follow_output() -> None:
                output.read_new_lines()
                channel.flush()

            streams = streams_of(task)
            with self._start(task, task_file, output_file) as process:
                streams.communicate(process, payload, follow_output)
            output.read_new_lines(command_ended=True)
        if error := self._error(output, process.returncode, streams):
            log_printed(task, streams.tails(), error)
            raise error
        if output.has_result:
            log_printed(task, streams.tails())
            return output.result
        log_printed(task, {"stderr": streams.tails()["stderr"]})
        return _result(streams)

    def child_tasks_completed(self, task: Task) -> Any:
        """Start the command for a hook, if `steps` lists that hook."""
        if task.step in self.steps:
            return self.execute(task)
        # An imported parent is given both hooks. A replay alone also leads here, with none due.
        is_due = context_of(task).row.step == task.step
        if not self.steps and (is_due or task.error_type == MissingSteps.__name__):
            raise MissingSteps(
                f"its step {task.step} is due, but the {self} is started only for run; add "
                f'steps = ["child_tasks_completed", "{CLEANUP}"] to [services.\'{task.model}\'], '
                f'or steps = ["{RUN}"] to do without hooks, and then reload the processor and '
                "retry the task"
            )
        return None

    cleanup = child_tasks_completed

    @contextlib.contextmanager
    def _files(self, columns: dict[str, Any]) -> Iterator[tuple[Path, Path]]:
        """Create the files QUEUED_TASK and QUEUED_OUTPUT, for the length of the block."""
        with contextlib.ExitStack() as stack:
            try:
                folder = stack.enter_context(private_folder())
                task_file, output_file = folder / "task.json", folder / "output.jsonl"
                task_file.touch(0o600)
                output_file.touch(0o600)
                text = dumps(columns, ensure_ascii=False, default=datetime.isoformat)
                # JSON spells the escape of a lone surrogate as Python does.
                task_file.write_text(f"{text}\n", "utf-8", "backslashreplace")
            except OSError as error:
                raise CommandFailed(
                    f"cannot create the files for the {self}: {error.strerror}; "
                    "set TMPDIR to a folder in which the processor can write"
                ) from None
            yield task_file, output_file

    def _start(self, task: Task, task_file: Path, output_file: Path) -> subprocess.Popen[bytes]:
        environment = (
            os.environ
            | self._env
            | {
                "QUEUED_TASK_ID": str(task.id),
                "QUEUED_TRIAL": str(task.number_of_trials),
                "QUEUED_MODEL": task.model,
                "QUEUED_CATEGORY": task.run_category,
                "QUEUED_STEP": task.step,
                "QUEUED_STEPS": ",".join(self.steps),
                "QUEUED_TASK": str(task_file),
                "QUEUED_OUTPUT": str(output_file),
            }
        )
        environment.pop("QUEUED_INPUT", None)
        if trace := context_of(task).trace:
            environment.pop("TRACESTATE", None)
            environment |= {name.upper(): value for name, value in trace.items()}

        def launch() -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                self._arguments,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=self._folder,
                env=environment,
                bufsize=0,
            )

        start = command_starter.get()
        marker = "QUEUED_OUTPUT", str(output_file)
        try:
            process = start(launch, marker) if start else launch()
        except OSError as error:
            raise CommandFailed(cannot_start(self._arguments, error)) from None
        if process is None:
            raise CommandFailed(f"the {self} was stopped before it started")
        return process

    def _error(self, output: CommandOutput, code: int, streams: CommandStreams) -> Exception | None:
        """Return what ends the step, or None for a success. A line wins over the exit status."""
        tails = streams.tails()
        ending = output.ending
        if isinstance(ending, Fail):
            return ending
        if ending and not output.problem:
            return with_printed(ending, streams)
        how = how_it_ended(code) if code else None
        if not how and output.results_due and not output.problem:
            how = "exited without its result"
        # Stdout explains a failure if it is not meant for the result, or if nothing else does.
        is_log = output.results_due or output.has_result or not tails["stderr"]
        printed = streams.printed() if is_log else tails["stderr"]
        problems = _lines(output.problem, how and f"the {self} {how}{printed and ': '}{printed}")
        return CommandFailed(problems) if problems else None


def command_name(arguments: list[str]) -> str:
    # The other arguments may hold a secret from the environment.
    return f"command {shlex.quote(arguments[0])}"


def cannot_start(arguments: list[str], error: OSError) -> str:
    return (
        f"cannot start the {command_name(arguments)}: {error.strerror}; it must be an executable "
        "file on the PATH, or have a slash in its path, and each argument is an item of its own"
    )


def how_it_ended(code: int) -> str:
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with {code}"


def streams_of(task: Task) -> CommandStreams:
    """Return streams whose output goes to the task's log."""
    keep = context_of(task).channel.keep
    return CommandStreams(lambda name, data: keep(Logged(task.id, time.time(), name, data, True)))


def with_printed(ending: Exception, streams: CommandStreams) -> Exception:
    """Add what a command has printed to an error that is to be retried."""
    is_retried = isinstance(ending, CommandFailed) and not isinstance(ending, Fail)
    if is_retried and (printed := streams.printed()):
        return type(ending)(f"{ending}\n\n{PRINTED_HEADING}\n{printed}")
    return ending


def payload_text(task: Task) -> str:
    """Return a task's payload as one line of JSON, with its numbers as they were spelt."""
    with contextlib.suppress(InvalidInput):  # Only a cleanup starts with an invalid payload.
        return dump_json(load_object(context_of(task).row.payload, "payload", VERBATIM), "payload")
    return "{}"


def describe_task(task: Task) -> dict[str, Any]:
    """Return the content of QUEUED_TASK."""
    columns: dict[str, Any] = {}
    for name in PUBLIC_COLUMNS:
        try:
            columns[name] = getattr(task, name)
        except InvalidInput:
            # Only a cleanup starts with a payload or meta_data that is not a JSON object.
            columns[name] = {}
    return columns | {"child_counts": task.child_counts}


def _result(streams: CommandStreams) -> Any:
    if (text := streams.whole_stdout()) is None:
        return Unstorable("stdout is larger than the limit of 8 MiB")
    try:
        return load_json(text, "stdout", VERBATIM)
    except InvalidInput:
        return text or None


def log_printed(task: Task, tails: dict[str, str], error: Exception | None = None) -> None:
    """Write the ends of a command's streams to the processor's log."""
    for stream, text in tails.items():
        if text:
            log = named_logger(context_of(task))
            write = log.info if error is None or isinstance(error, Snooze) else log.warning
            with not_kept:
                write(f"command wrote to {stream}", **{stream: text})


def _lines(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))
