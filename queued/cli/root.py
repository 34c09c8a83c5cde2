"""Groups the commands, and gives each kind of error its exit code."""

import io
import re
import sys
from importlib import import_module
from typing import Any

import click

from queued.cli.app import App
from queued.errors import ConfigError, InvalidInput, QueuedError, SchemaError, suggest
from queued.formatting import printable

FAILED = 1
WRONG_USAGE = 2
BAD_CONFIGURATION = 78

# The sections of `--help`: each command's name, and where in this package it is.
SECTIONS = {
    "Add and run": {
        "add": "add:add",
        "schedule": "schedules:schedule",
        "unschedule": "schedules:unschedule",
        "processor": "daemons:processor",
        "lock": "lock:lock",
    },
    "Look": {
        "status": "reports:status",
        "errors": "reports:errors",
        "list": "reports:list_tasks",
        "show": "reports:show",
        "logs": "trails:logs",
        "audit": "trails:audit",
        "limits": "limits:limits",
        "web": "daemons:web",
    },
    "Act": {
        "retry": "control:retry",
        "cancel": "control:cancel",
        "edit": "control:edit",
        "signal": "control:signal",
        "pause": "control:pause",
        "resume": "control:resume",
        "limit": "limits:limit",
        "reload": "daemons:reload",
        "cleanup": "control:cleanup",
    },
    "Set up and check": {
        "services": "setup:services",
        "schedules": "schedules:schedules",
        "db": "setup:db",
        "php": "setup:php",
        "doctor": "health:doctor",
        "health": "health:health",
    },
}
_LOCATIONS = {name: location for section in SECTIONS.values() for name, location in section.items()}
# Commands of other tools, each with the one to suggest instead.
_SUGGESTIONS = {
    typed: command
    for command, synonyms in {
        "processor": ("worker", "work", "run", "start", "consume", "run-queues"),
        "add": ("enqueue", "push", "put"),
        "list": ("ls", "tasks", "jobs"),
        "db upgrade": ("init", "migrate", "upgrade"),
        "db import": ("import",),
        "cleanup": ("purge", "prune", "delete"),
        "web": ("dashboard", "ui"),
        "--help": ("help",),
        "--version": ("version",),
    }.items()
    for typed in synonyms
}
# A URL's password, even if the URL was cut short or taken for a path. "password" is our example.
_PASSWORD = re.compile(
    r"(:/+[^\s:/\[]*:)(?!password@)(?:\S*(?=@)|(?!\d+\b)\S+)|(password=)[^\s&\"']+", re.IGNORECASE
)


class Commands(click.Group):
    """Imports each command on demand, and turns errors into messages and exit codes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_LOCATIONS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _LOCATIONS:
            return None
        module, _, name = _LOCATIONS[cmd_name].partition(":")
        command: click.Command = getattr(import_module(f"queued.cli.{module}"), name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _LOCATIONS and not ctx.resilient_parsing:
            meant = _SUGGESTIONS.get(args[0])
            remedy = f'; did you mean "{meant}"?' if meant else suggest(args[0], _LOCATIONS)
            ctx.fail(f'there is no command "{printable(args[0])}"{remedy}')
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in SECTIONS.items():
            commands = {name: self.get_command(ctx, name) for name in names}
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{name:9}", c.get_short_help_str(66)) for name, c in commands.items() if c]
                )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            if error.option_name in ("--config", "--database-url"):
                example = f"queue {error.option_name} ... {ctx.invoked_subcommand}"
                ctx.fail(f"{error.option_name} goes before the command, as in: {example}")
            if ctx.invoked_subcommand == "lock":
                ctx.fail(
                    f"{error.message} Put -- before the command, as in: queue lock NAME -- ls -l"
                )
            raise
        except click.ClickException as error:
            vars(error)["message"] = _without_passwords(error.message)
            raise
        except QueuedError as error:
            click.echo(f"Error: {printable(_without_passwords(str(error)), lines=True)}", err=True)
            ctx.exit(_exit_code(error))


def _without_passwords(message: str) -> str:
    """Hide the password of a URL that was typed in the wrong place, which its error repeats."""
    return _PASSWORD.sub(r"\1\2***", message)


def _exit_code(error: QueuedError) -> int:
    if isinstance(error, ConfigError | SchemaError):
        return BAD_CONFIGURATION
    return WRONG_USAGE if isinstance(error, InvalidInput) else FAILED


@click.group("queue", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--config",
    "config_path",
    type=click.Path(readable=False),
    metavar="FILE",
    help="The configuration file. Default: QUEUED_CONFIG, else queued.toml, else config.toml.",
)
@click.option(
    "--database-url",
    metavar="URL",
    help="The database. Default: QUEUED_DATABASE_URL, else the configuration's.",
)
@click.version_option(package_name="queued", message="queued %(version)s")
@click.pass_context
def main(ctx: click.Context, config_path: str | None, database_url: str | None) -> None:
    """Keep tasks in SQL, and run each category one at a time, in order.

    \b
    Example:
      queue add shop.label '{"order": 7}' --category order:7
      queue processor --stop-when-empty
      queue status

    \b
    Completion, for bash (likewise zsh_source and fish_source):
      eval "$(_QUEUE_COMPLETE=bash_source queue)"
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may not be UTF-8.
    # `manage.py queue` passes its own kind of App.
    ctx.obj = (ctx.obj or App)(config_path, database_url)
    ctx.call_on_close(ctx.obj.close)
