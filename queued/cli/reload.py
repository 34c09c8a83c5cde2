"""Defines `queue reload`."""

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.output import remark, say, say_json

_WORDS = {
    "asked": "has been asked to reload",
    "loading": "is still loading",
    "reloaded": "has reloaded",
    "refused": "refused to reload, and keeps its old code",
    "silent": "does not answer",
    "stopped": "has stopped",
    "skipped": "cannot reload",
}
_SUCCESSES = ("reloaded", "stopped", "skipped")


@click.command()
@click.option("--name", metavar="NAME", help="Only the processors of this name.")
@click.option("--wait", is_flag=True, help="Wait for them, and exit 1 if one has not reloaded.")
@click.option("--timeout", type=options.DURATION, help="The longest to wait. Default: 15m.")
@options.as_json
@click.pass_obj
def reload(app: App, name: str | None, wait: bool, timeout: float | None, as_json: bool) -> None:
    """Make all processors load new code and settings.

    It does what SIGHUP does, through the database. Running tasks finish on the old code.

    \b
    Example:
      queue reload --wait
    """
    wait = wait or timeout is not None
    found = app.queue.reload(name, wait=wait, timeout="15m" if timeout is None else timeout)
    failed = [each for each in found if wait and each.state not in _SUCCESSES]
    if as_json:
        say_json(found)
    for each in failed if as_json else found:
        line = f"{each.name} (pid {each.pid} on {each.host}) {_WORDS[each.state]}"
        for part in f"{line}: {each.reason}".splitlines() if each.reason else [f"{line}."]:
            (remark if each in failed else say)(part)
    if failed:
        raise SystemExit(1)
