"""Defines `manage.py queue`, which is the whole `queue` command."""

import argparse
import contextlib
import os
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from queued.cli import main
from queued.django.command_line import DjangoApp


class Command(BaseCommand):
    """Hands its arguments to the `queue` command, which has its own help and exit codes."""

    help = "Runs, adds and inspects tasks. `manage.py queue --help` lists the commands."
    # They would slow every command down. `queue doctor` and `check` are there to be run.
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER, metavar="COMMAND")

    def run_from_argv(self, argv: list[str]) -> None:
        # manage.py has applied these already, wherever they stand.
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        end = argv.index("--") if "--" in argv else len(argv)
        arguments = parser.parse_known_args(argv[2:end])[1] + argv[end:]
        main(arguments, f"{os.path.basename(argv[0])} queue", obj=DjangoApp)

    def handle(self, *arguments: str, **options: Any) -> None:
        """Run the command for `call_command`."""
        with contextlib.ExitStack() as stack:
            if output := options.get("stdout"):
                stack.enter_context(contextlib.redirect_stdout(output))
            if errors := options.get("stderr"):
                stack.enter_context(contextlib.redirect_stderr(errors))
            try:
                main(arguments, "manage.py queue", obj=DjangoApp)
            except SystemExit as ending:
                if isinstance(code := ending.code, int) and code:
                    raise CommandError(f"queue exited with {code}", returncode=code) from None
