"""A service that is another program."""

import contextlib
import os
import shlex
import subprocess
import threading
from typing import IO, Any

from queued.model.errors import InvalidInput
from queued.model.values import MAX_JSON_BYTES, dump_json, load_json
from queued.services.task import Task

_STDERR_BYTES = 32 * 1024
# A program that the command left running may keep its pipes open for ever.
_LINGER = 1.0


class CommandFailed(Exception):
    pass


class Command:
    def __init__(self, arguments: list[str], folder: str) -> None:
        self._arguments = arguments
        self._folder = folder

    def __str__(self) -> str:
        # The arguments may hold a secret from the environment.
        return f"command {shlex.quote(self._arguments[0])}"

    def execute(self, task: Task) -> Any:
        environment = os.environ | {
            "QUEUED_TASK_ID": str(task.id),
            "QUEUED_TRIAL": str(task.number_of_trials),
            "QUEUED_MODEL": task.model,
            "QUEUED_CATEGORY": task.run_category,
        }
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(
                self._arguments,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                cwd=self._folder,
                env=environment,
                bufsize=0,
            )
        except OSError as error:
            raise CommandFailed(f"cannot start the {self}: {error.strerror}") from None
        output, errors = bytearray(), bytearray()
        pumps = [
            _start(_feed, process.stdin, dump_json(task.payload, "payload").encode() + b"\n"),
            _start(_keep_tail, process.stdout, output, MAX_JSON_BYTES + 1),
            _start(_keep_tail, process.stderr, errors, _STDERR_BYTES),
        ]
        code = process.wait()
        for pump in pumps:
            pump.join(_LINGER)
        if code:
            ending = f"exited with {code}" if code > 0 else f"was killed by signal {-code}"
            # PHP prints its fatal errors on stdout.
            said = (errors or output[-_STDERR_BYTES:]).decode(errors="backslashreplace").strip()
            raise CommandFailed(f"the {self} {ending}{said and ': '}{said}")
        if len(output) > MAX_JSON_BYTES:
            task.log.warning("result dropped", reason="stdout is larger than the limit of 8 MiB")
            return None
        text = output.decode(errors="backslashreplace").removesuffix("\n")
        try:
            return load_json(text, "stdout")
        except InvalidInput:
            return text or None


def _start(pump: Any, *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=pump, args=arguments, daemon=True)
    thread.start()
    return thread


def _feed(stream: IO[bytes], data: bytes) -> None:
    with contextlib.suppress(BrokenPipeError), stream:
        while data:
            data = data[stream.write(data) :]


def _keep_tail(stream: IO[bytes], kept: bytearray, size: int) -> None:
    with stream:
        while chunk := stream.read(65536):
            kept += chunk
            del kept[:-size]
