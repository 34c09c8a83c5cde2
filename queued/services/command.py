"""Runs another program as a service."""

import os
import selectors
import shlex
import signal
import subprocess
from functools import partial
from time import monotonic
from typing import Any

from queued.model.errors import InvalidInput
from queued.model.values import MAX_JSON_BYTES, dump_json, load_json
from queued.services.command_stopper import command_stopper
from queued.services.task import Task

_STDERR_BYTES = 32 * 1024
# A program that the command left running may keep its pipes open for ever.
_LINGER_SECONDS = 1.0
_EXIT_CHECK_SECONDS = 0.1


class CommandFailed(Exception):
    """Fails a task whose command could not start, or did not exit with 0."""


class Command:
    """Starts a program for each task, with the payload on stdin and the result on stdout."""

    def __init__(self, arguments: list[str], folder: str) -> None:
        self._arguments = arguments
        self._folder = folder

    def __str__(self) -> str:
        # The arguments may hold a secret from the environment.
        return f"command {shlex.quote(self._arguments[0])}"

    def execute(self, task: Task) -> Any:
        marker = "QUEUED_EXECUTION", os.urandom(16).hex()
        environment = os.environ | {
            marker[0]: marker[1],
            "QUEUED_TASK_ID": str(task.id),
            "QUEUED_TRIAL": str(task.number_of_trials),
            "QUEUED_MODEL": task.model,
            "QUEUED_CATEGORY": task.run_category,
        }
        payload = dump_json(task.payload, "payload").encode() + b"\n"
        pipe = subprocess.PIPE
        launch = partial(
            subprocess.Popen[bytes],
            self._arguments,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            cwd=self._folder,
            env=environment,
            bufsize=0,
        )
        stopper = command_stopper.get()
        try:
            process = stopper.start(launch, marker) if stopper else launch()
        except OSError as error:
            raise CommandFailed(
                f"cannot start the {self}: {error.strerror}; it must be an executable file on the "
                "PATH, or have a slash in its path, and each argument is an item of its own"
            ) from None
        if process is None:
            raise CommandFailed(f"the {self} was stopped before it started")
        with process:
            output, errors = _communicate(process, payload)
        if code := process.returncode:
            ending = f"exited with {code}"
            if code < 0:
                ending = f"was killed by signal {-code} ({signal.strsignal(-code)})"
            # PHP prints its fatal errors on stdout.
            message = _text(errors).strip() or _text(output[-_STDERR_BYTES:]).strip()
            raise CommandFailed(f"the {self} {ending}{message and ': '}{message}")
        if message := _text(errors).strip():
            task.log.info("command wrote to stderr", stderr=message)
        if len(output) > MAX_JSON_BYTES:
            task.log.warning("result dropped", reason="stdout is larger than the limit of 8 MiB")
            return None
        text = _text(output).rstrip("\r\n")
        try:
            return load_json(text, "stdout")
        except InvalidInput:
            return text or None


def _communicate(process: "subprocess.Popen[bytes]", payload: bytes) -> tuple[bytearray, bytearray]:
    """Feed stdin, and keep the ends of stdout and stderr. `Popen.communicate` would keep it all."""
    assert process.stdin and process.stdout and process.stderr
    output = bytearray()
    errors = bytearray()
    unsent = memoryview(payload)
    os.set_blocking(process.stdin.fileno(), False)
    give_up = None
    with selectors.DefaultSelector() as pipes:
        pipes.register(process.stdin, selectors.EVENT_WRITE)
        pipes.register(process.stdout, selectors.EVENT_READ, (output, MAX_JSON_BYTES + 1))
        pipes.register(process.stderr, selectors.EVENT_READ, (errors, _STDERR_BYTES))
        while pipes.get_map():
            is_last_round = give_up is not None and monotonic() > give_up
            for key, _ in pipes.select(_EXIT_CHECK_SECONDS):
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
