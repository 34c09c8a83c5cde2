"""Defines the commands that keep running, `queue processor` and `queue web`, and `queue reload`."""

import os
from typing import Any

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.output import remark, say, say_json
from queued.domain.audit import Author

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
def processor(app: App, /, categories: tuple[str, ...], name: str | None, **flags: Any) -> None:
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
    asked = Options(checked_name(name, filters), filters, **flags, error_logger=app.error_logger)
    app.announce_database()
    release = Release.enter_first(app.config.file, app.database_url, app.config_reader())
    ran = run_processor(release, asked)
    if not ran and not asked.quiet:
        click.echo("Command is already running.")


@click.command()
@click.option("--name", metavar="NAME", help="Only the processors of this name.")
@click.option("--wait", is_flag=True, help="Wait for them, and exit 1 if one has not reloaded.")
@click.option("--timeout", type=options.DURATION, help="The longest to wait. Default: 15m.")
@options.audited
@options.as_json
@click.pass_obj
def reload(
    app: App, name: str | None, wait: bool, timeout: float | None, author: Author, as_json: bool
) -> None:
    """Make all processors load new code and settings.

    It does what SIGHUP does, through the database. Running tasks finish on the old code.

    \b
    Example:
      queue reload --wait
    """
    wait = wait or timeout is not None
    found = app.queue.reload(
        name, wait=wait, timeout="15m" if timeout is None else timeout, **author
    )
    failed = [each for each in found if wait and each.state not in _SUCCESSES]
    if as_json:
        say_json(found)
    for each in failed if as_json else found:
        line = f"{each.name} (pid {each.pid} on {each.host}) {_WORDS[each.state]}"
        for part in f"{line}: {each.reason}".splitlines() if each.reason else [f"{line}."]:
            (remark if each in failed else say)(part)
    if failed:
        raise SystemExit(1)


@click.command()
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    metavar="ADDRESS",
    help="Where to listen. Any address but loopback needs QUEUED_WEB_PASSWORD.",
)
@click.option(
    "--port",
    default=8765,
    show_default=True,
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="0 picks a free one.",
)
@click.option("--read-only", is_flag=True, help="Refuse every change.")
@click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="A host name that browsers reach it by. Repeatable; needs QUEUED_WEB_PASSWORD.",
)
@click.option("--prefix", default="", metavar="PATH", help="Serve under a path, as in /queue.")
@click.pass_obj
def web(
    app: App, host: str, port: int, read_only: bool, allowed_hosts: tuple[str, ...], prefix: str
) -> None:
    """Serve the dashboard, and metrics for Prometheus.

    The password is read from QUEUED_WEB_PASSWORD, and any user name goes with it. Without that, a
    random one is kept in state_dir, and a link that signs in is printed.

    \b
    Example:
      queue web --port 8765 --read-only
    """
    import secrets

    from queued.web.access import PASSWORD_FILE, Access
    from queued.web.app import build_app
    from queued.web.server import check_address, serve, stored_password

    password = os.environ.get("QUEUED_WEB_PASSWORD")
    names = check_address(host, allowed_hosts, has_password=bool(password))
    queue, file = app.queue, app.config.state_path / PASSWORD_FILE
    # A link ends up in histories and logs, so it has a token that expires with this process.
    token = None if password else secrets.token_urlsafe()
    password = password or stored_password(file)
    access = Access(password, None, names, read_only=read_only, link_token=token)

    def announce(url: str) -> None:
        if token:
            say(f"Sign in at {url}?token={token}")
            say(f"Or use any user name, and the password in {file}")

    serve(build_app(queue, access), host, port, prefix, announce)
