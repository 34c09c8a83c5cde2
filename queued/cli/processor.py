"""Defines `queue processor`, which starts the daemon, and `queue reload`."""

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
@click.option(
    "--action",
    type=click.Choice(["run-queues", "runQueues"]),
    default="run-queues",
    expose_value=False,
    help="What to do. There is one action, under two spellings.",
)
@click.option(
    "--category",
    "categories",
    multiple=True,
    metavar="NAME",
    shell_complete=options.complete_category,
    help="Run only this category, or with a trailing * this prefix. Repeatable.",
)
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    help="The most worker processes. Default: the configuration's.",
)
@click.option(
    "--name",
    metavar="NAME",
    help="Names the processor and its lock. Default: the host name, plus any --category.",
)
@click.option("--stop-when-empty", is_flag=True, help="Exit once nothing runs or could start.")
@click.option(
    "--max-tasks", type=click.IntRange(min=1), metavar="N", help="Exit after this many starts."
)
@click.option(
    "--max-time",
    type=options.DURATION,
    help="Start nothing after this long, and exit when the running tasks have ended.",
)
@click.option("--wait-for-lock", is_flag=True, help="If the lock is held, stand by for it.")
@click.option("--quiet", is_flag=True, help="Print only warnings and errors, for cron.")
@click.option(
    "--reload",
    is_flag=True,
    help="For development: reload when a Python file or the configuration changes.",
)
@click.pass_obj
def processor(
    app: App,
    categories: tuple[str, ...],
    workers: int | None,
    name: str | None,
    stop_when_empty: bool,
    max_tasks: int | None,
    max_time: float | None,
    wait_for_lock: bool,
    quiet: bool,
    reload: bool,
) -> None:
    """Run tasks: the daemon.

    SIGTERM or SIGINT lets running tasks finish for shutdown_timeout; a second signal interrupts
    them. SIGHUP rereads the configuration and replaces the workers.

    \b
    Example:
      queue processor --action=run-queues
      queue processor --category 'order:*' --stop-when-empty --quiet
    """
    from queued.processor.deploy.release import Release
    from queued.processor.settings import Options, checked_categories, checked_name
    from queued.processor.start import run_processor

    filters = checked_categories(categories)
    asked = Options(
        name=checked_name(name, filters),
        categories=filters,
        workers=workers,
        stop_when_empty=stop_when_empty,
        max_tasks=max_tasks,
        max_time=max_time,
        wait_for_lock=wait_for_lock,
        quiet=quiet,
        reload=reload,
    )
    app.announce_database()
    release = Release.enter_first(app.config.file, app.database_url, app.config_reader())
    ran = run_processor(release, asked)
    if not ran and not quiet:
        click.echo("Command is already running.")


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
