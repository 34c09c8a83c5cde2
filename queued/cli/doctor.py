"""Defines `queue doctor`, which prints the results of the checks."""

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.output import say_json

_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}


@click.command()
@options.as_json
@click.pass_obj
def doctor(app: App, as_json: bool) -> None:
    """Check the setup, and give the remedy for what is wrong.

    It changes nothing. Run it as the processor's user, with the same environment. The exit code is
    1 for a problem, or 78 if the configuration or the services do not load; warnings leave it 0.

    \b
    Example:
      queue doctor
    """
    from queued.cli.checks import run_checks
    from queued.cli.root import BAD_CONFIGURATION, FAILED
    from queued.cli.tables import draw, text

    findings = []
    for finding in run_checks(app):
        findings.append(finding)
        if not as_json:
            level = text(f"{finding.level:9}", _STYLES[finding.level])
            message = finding.message.replace("\n", "\n" + " " * 24)
            draw(level + text(f"{finding.check:15}{message}", "default", lines=True))
    if as_json:
        say_json(findings)
    if failed := {finding.check for finding in findings if finding.level == "problem"}:
        raise SystemExit(BAD_CONFIGURATION if failed & {"configuration", "services"} else FAILED)
