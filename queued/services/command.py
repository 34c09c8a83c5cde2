"""Runs another program as a service."""

import contextlib
import os
import selectors
import shlex
import signal
import subprocess
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from time import monotonic
from typing import Any

from queued.model.errors import Fail, InvalidInput
from queued.model.exact_numbers import dumps
from queued.model.execution import RUN
from queued.model.task import PUBLIC_COLUMNS
from queued.model.values import MAX_JSON_BYTES, VERBATIM, dump_json, load_json, load_object
from queued.services.command_folder import delete_abandoned_folders, private_folder
from queued.services.command_output import CommandOutput
from queued.services.command_stopper import command_stopper
from queued.services.task import Task, context_of

_STDERR_BYTES = 32 * 1024
# A program that the command left running may keep its pipes open for ever.
_LINGER_SECONDS = 1.0
# How often to look for new lines in the output file, and for the command's exit.
_CHECK_SECONDS = 0.1


class CommandFailed(Exception):
    """Fails a task whose command could not start, did not exit with 0, or wrote an invalid line."""


class Command:
    """Starts a program for each step, with the payload on stdin and the result on stdout.

    It keeps nothing about a task, so several threads can use it at once.
    """

    def __init__(self, arguments: list[str], folder: str, steps: Iterable[str] = ()) -> None:
        self._arguments = arguments
        self._folder = folder
        # A service has a hook if it has a method of that name.
        for step in set(steps) - {RUN}:
            setattr(self, step, self.execute)
        delete_abandoned_folders()

    def __str__(self) -> str:
        # The arguments may hold a secret from the environment.
        return f"command {shlex.quote(self._arguments[0])}"

    def execute(self, task: Task) -> Any:
        columns = _describe(task)
        if columns["payload"]:
            columns["payload"] = load_object(context_of(task).row.payload, "payload", VERBATIM)
        payload = dump_json(columns["payload"], "payload").encode() + b"\n"
        with self._files(columns) as (task_file, output_file):
            output = CommandOutput(output_file, task)

            def follow_output() -> None:
                output.read_new_lines()
                context_of(task).channel.flush()

            with self._start(task, task_file, output_file) as process:
                stdout, stderr = _communicate(process, payload, follow_output)
            output.read_new_lines(command_ended=True)
        self._raise_unless_succeeded(task, output, process.returncode, stdout, stderr)
        return _result(task, stdout)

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
        environment = os.environ | {
            "QUEUED_TASK_ID": str(task.id),
            "QUEUED_TRIAL": str(task.number_of_trials),
            "QUEUED_MODEL": task.model,
            "QUEUED_CATEGORY": task.run_category,
            "QUEUED_STEP": task.step,
            "QUEUED_TASK": str(task_file),
            "QUEUED_OUTPUT": str(output_file),
        }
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

        stopper = command_stopper.get()
        marker = "QUEUED_OUTPUT", str(output_file)
        try:
            process = stopper.start(launch, marker) if stopper else launch()
        except OSError as error:
            raise CommandFailed(
                f"cannot start the {self}: {error.strerror}; it must be an executable file on the "
                "PATH, or have a slash in its path, and each argument is an item of its own"
            ) from None
        if process is None:
            raise CommandFailed(f"the {self} was stopped before it started")
        return process

    def _raise_unless_succeeded(
        self, task: Task, output: CommandOutput, code: int, stdout: bytearray, stderr: bytearray
    ) -> None:
        """Raise what ends the step. A snooze or a fail stands whatever the exit status is."""
        message = _text(stderr).strip()
        if code and (output.problem or not output.ending):
            how = f"exited with {code}"
            if code < 0:
                how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
            # PHP prints its fatal errors on stdout.
            message = message or _text(stdout[-_STDERR_BYTES:]).strip()
            exit_problem = f"the {self} {how}{message and ': '}{message}"
        else:
            exit_problem = None
            if message:
                task.log.info("command wrote to stderr", stderr=message)
        if isinstance(output.ending, Fail):
            raise output.ending
        if problems := "\n".join(filter(None, [output.problem, exit_problem])):
            raise CommandFailed(problems)
        if output.ending:
            raise output.ending


def _describe(task: Task) -> dict[str, Any]:
    """Return the content of QUEUED_TASK."""
    columns: dict[str, Any] = {}
    for name in PUBLIC_COLUMNS:
        try:
            columns[name] = getattr(task, name)
        except InvalidInput:
            # Only a cleanup starts with a payload or meta_data that is not a JSON object.
            columns[name] = {}
    return columns | {"child_counts": task.child_counts}


def _result(task: Task, stdout: bytearray) -> Any:
    if len(stdout) > MAX_JSON_BYTES:
        task.log.warning("result dropped", reason="stdout is larger than the limit of 8 MiB")
        return None
    text = _text(stdout).rstrip("\r\n")
    try:
        return load_json(text, "stdout", VERBATIM)
    except InvalidInput:
        return text or None


def _communicate(
    process: subprocess.Popen[bytes], payload: bytes, while_running: Callable[[], None]
) -> tuple[bytearray, bytearray]:
    """Feed stdin, keep the ends of stdout and stderr, and wait for the exit.

    `Popen.communicate` would keep all of the output, and could not call `while_running`.
    """
    assert process.stdin and process.stdout and process.stderr
    output = bytearray()
    errors = bytearray()
    unsent = memoryview(payload)
    os.set_blocking(process.stdin.fileno(), False)
    give_up = None
    with selectors.PollSelector() as pipes:
        pipes.register(process.stdin, selectors.EVENT_WRITE)
        pipes.register(process.stdout, selectors.EVENT_READ, (output, MAX_JSON_BYTES + 1))
        pipes.register(process.stderr, selectors.EVENT_READ, (errors, _STDERR_BYTES))
        while pipes.get_map():
            is_last_round = give_up is not None and monotonic() > give_up
            for key, _ in pipes.select(_CHECK_SECONDS):
                if key.fileobj is process.stdin:
                    if not (unsent := _send(key.fd, unsent)):
                        pipes.unregister(process.stdin)
                        process.stdin.close()
                elif chunk := os.read(key.fd, 1 << 16):
                    kept, size = key.data
                    kept += chunk
                    del kept[:-size]
                else:
                    pipes.unregister(key.fileobj)
            if is_last_round:
                break
            if give_up is None and process.poll() is not None:
                give_up = monotonic() + _LINGER_SECONDS
            while_running()
    # A command can close its streams and go on.
    while process.poll() is None:
        while_running()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_CHECK_SECONDS)
    return output, errors


def _send(pipe: int, data: memoryview) -> memoryview:
    """Write what fits, and return the rest. A command need not read its payload."""
    try:
        return data[os.write(pipe, data) :]
    except BrokenPipeError:
        return data[:0]


def _text(output: bytearray) -> str:
    # PHP echoes the byte order mark of a script that was saved with one.
    return output.decode("utf-8-sig", "backslashreplace")
