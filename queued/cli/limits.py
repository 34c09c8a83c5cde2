"""Provides the commands that show and change limits."""

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.output import remark, report, say, say_json
from queued.domain.audit import Author
from queued.errors import InvalidInput
from queued.formatting import utc


@click.command()
@click.argument("name")
@click.argument("key", required=False)
@click.option("--rate", metavar="RATE", help="Starts allowed in any such period, as in 50/s.")
@click.option("--running", type=int, metavar="N", help="The most tasks at once.")
@click.option("--reset", is_flag=True, help="Go back to the file's values, and lift a closure.")
@options.audited
@options.as_json
@click.pass_obj
def limit(
    app: App,
    name: str,
    key: str | None,
    rate: str | None,
    running: int | None,
    reset: bool,
    author: Author,
    as_json: bool,
) -> None:
    """Change a limit on all hosts, without a reload.

    The limit must be declared in [limits]. KEY is a category or a family, to change only its
    allowance. What you do not give stays as it is.

    \b
    Example:
      queue limit partner customer:7 --rate 50/s --running 10
      queue limit partner --reset
    """
    if reset == (rate is not None or running is not None):
        raise InvalidInput("give --rate or --running, or else --reset")
    from queued.client.limits import checked_values, described

    if reset:
        changed, what = app.queue.reset_limit(name, key, **author), described(name, key)
        text = f"Reset {what}." if changed else f"Nothing was set for {what}, and it is not closed."
    else:
        app.queue.set_limit(name, key, rate=rate, running=running, **author)
        changed, text = True, f"Set {described(name, key, checked_values(rate, running))}."
    report(as_json, {"name": name, "key": key, "changed": changed}, text)


@click.command()
@click.argument("search", required=False)
@click.option(
    "--limit",
    "most",
    type=click.IntRange(0),
    default=50,
    show_default=True,
    help="The most allowances to show.",
)
@options.as_json
@click.pass_obj
def limits(app: App, search: str | None, most: int, as_json: bool) -> None:
    """Show the limits, their use, and what waits for them.

    SEARCH is a part of a limit's name or of a key. Recent counts the starts within the rate's
    period.

    \b
    Example:
      queue limits customer:7
    """
    from queued.cli.tables import Column, draw, table

    found = app.queue.limits(search=search, limit=most)
    if as_json:
        say_json(found)
    elif not found:
        say("No limit matches." if search else "No limits are declared in [limits].")
    else:
        counts = (
            Column(name, is_number=True) for name in ("At once", "Recent", "Running", "Waiting")
        )
        rows = [
            (
                each.name,
                each.key or (f"each {each.per}" if each.per else ""),
                each.rate or "",
                *("" if n is None else f"{n:,}" for n in (each.running, each.recent_starts)),
                f"{each.running_now:,}",
                f"{each.waiting:,}",
                "at run time" if each.is_set else "",
                utc(each.closed_until) if each.closed_until else "",
            )
            for each in found
        ]
        draw(table(["Limit", "For", "Rate", *counts, "Set", "Closed until"], rows))
    if sum(each.key is not None for each in found) == most > 0:
        remark(f"These are {most:,} allowances. Search for others, or raise --limit.")
