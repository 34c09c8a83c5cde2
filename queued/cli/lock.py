"""Defines `queue lock`, which keeps two runs of a command from overlapping."""

import os
import signal
from typing import TYPE_CHECKING

import click

from queued.cli.app import App
from queued.cli.output import say
from queued.errors import InvalidInput, QueuedError

if TYPE_CHECKING:
    from pathlib import Path

_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
# The exit codes that a shell uses.
_CANNOT_RUN = 126
_NOT_FOUND = 127
_SIGNALLED = 128


@click.command()
@click.argument("name")
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--wait-for-lock", is_flag=True, help="If it is running, wait and then run.")
@click.option("--quiet", is_flag=True, help="Print nothing if it is running, for cron.")
@click.pass_obj
def lock(app: App, name: str, command: tuple[str, ...], wait_for_lock: bool, quiet: bool) -> None:
    """Run a command unless it is already running.

    The lock is a file in state_dir, so it covers one host. Signals go to the command, and its exit
    code comes back. If the lock is held, the exit code is 0.

    \b
    Example:
      queue lock fetch-orders -- python fetch_orders.py --since 1h
    """
    from filelock import FileLock, Timeout

    from queued.private_files import create_lock_file

    file = _lock_file(app, name)
    descriptors = list[int]()
    held = FileLock(file, fallback_to_soft=False, on_acquired=descriptors.append)
    try:
        create_lock_file(file)
        held.acquire(blocking=wait_for_lock)
    except Timeout:
        if not quiet:
            say("Command is already running.")
        return
    except OSError as error:
        raise QueuedError(
            f"cannot lock {file}: {error.strerror}; check its owner, and state_dir"
        ) from None
    try:
        raise SystemExit(_run(command, descriptors))
    finally:
        held.release()


def _lock_file(app: App, name: str) -> "Path":
    from urllib.parse import quote

    encoded = quote(os.fsencode(name), safe="")
    if not 0 < len(encoded) <= 200:
        raise InvalidInput('give the lock a name of up to 200 plain characters, like "import"')
    return app.config.state_path / f"job-{encoded}.lock"


def _run(command: tuple[str, ...], lock_descriptors: list[int]) -> int:
    """Run the command, forward signals to it, and return its exit code."""
    import subprocess

    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, _frame: object) -> None:
        if child is None:
            early.append(number)
        elif number not in _FROM_KEYBOARD or not _is_in_foreground():
            child.send_signal(number)

    for number in (*_FORWARDED, *_FROM_KEYBOARD):
        # Leave ignored signals alone, so that the command ignores them too, as under nohup.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, forward)
    # The command shares the lock, so that it stays held even if this process is killed.
    for descriptor in lock_descriptors:
        os.set_inheritable(descriptor, True)
    try:
        child = subprocess.Popen(command, close_fds=False)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        remedy = "; cron has a short PATH, so give its full path" if missing else ""
        if missing and " " in command[0]:
            remedy = "; there is no shell, so leave the quotes out, or put sh -c before it"
        click.echo(f"Error: cannot run {command[0]!r}: {error.strerror}{remedy}", err=True)
        return _NOT_FOUND if missing else _CANNOT_RUN
    for missed in early:
        child.send_signal(missed)
    code = child.wait()
    return code if code >= 0 else _SIGNALLED - code


def _is_in_foreground() -> bool:
    """Tell whether this process is in a terminal's foreground.

    If so, the command receives Ctrl-C itself, and must not be sent it a second time.
    """
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
