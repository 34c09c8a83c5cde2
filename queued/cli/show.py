"""`queue show`."""

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.output import fields_of, say_json


@click.command()
@click.argument("task_id", type=options.TASK_ID, metavar="ID")
@options.as_json
@click.pass_obj
def show(app: App, task_id: int, as_json: bool) -> None:
    """Show one task: why it waits, its history and its tree.

    \b
    Example:
      queue show 18423
    """
    details = app.queue.details(task_id)
    if as_json:
        extras = fields_of(details)
        say_json(fields_of(extras.pop("task")) | extras)
    else:
        from queued.cli.screen import draw
        from queued.cli.task_view import describe

        draw(*describe(details))
