"""Defines `queue web`, which serves the dashboard."""

import os

import click

from queued.cli.app import App
from queued.cli.output import say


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
