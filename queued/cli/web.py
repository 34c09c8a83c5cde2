"""Defines `queue web`, which serves the dashboard."""

import os

import click

from queued.cli.app import App


@click.command()
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    metavar="ADDRESS",
    help="Where to listen. Any address but loopback needs a password.",
)
@click.option(
    "--port",
    default=8765,
    show_default=True,
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="0 picks a free one.",
)
@click.option("--read-only", is_flag=True, help="Refuse retry, cancel, pause and resume.")
@click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="A host name that browsers reach it by. Repeatable; needs a password.",
)
@click.option("--prefix", default="", metavar="PATH", help="Serve under a path, as in /queue.")
@click.pass_obj
def web(
    app: App, host: str, port: int, read_only: bool, allowed_hosts: tuple[str, ...], prefix: str
) -> None:
    """Serve the dashboard, and metrics for Prometheus.

    The password is read from QUEUED_WEB_PASSWORD. Any user name goes with it.

    \b
    Example:
      queue web --port 8765 --read-only
    """
    from queued.web import create_app
    from queued.web.server import check_address, serve

    password = os.environ.get("QUEUED_WEB_PASSWORD") or None
    names = check_address(host, allowed_hosts, has_password=bool(password))
    dashboard = create_app(app.queue, password=password, read_only=read_only, allowed_hosts=names)
    serve(dashboard, host, port, prefix)
