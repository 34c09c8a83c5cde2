"""Defines `queue add`, which checks and adds one task or a file of them."""

import os
from datetime import UTC, datetime, timedelta, timezone
from typing import Any

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.options import DURATION, Parsed
from queued.cli.output import remark, report, say, say_json
from queued.domain.task import TaskFailed
from queued.errors import ConfigError, InvalidInput, suggest
from queued.formatting import counted, utc
from queued.payloads.values import USER_INPUT, NotJson, load_object

_FILE_OPTIONS = ("file_format", "encoding", "delimiter", "skip_lines", "columns", "as_is")
_LONG_WAITS = ("no_processor", "paused", "held", "window")

# No real zone is at this offset, so it marks a time that was given without one.
_UNSTATED = timezone(timedelta(seconds=1))
_DURATION_OPTIONS = {"--at": "--delay", "--deadline": "--timeout, which limits each trial"}


def _json_object(text: str) -> dict[str, Any]:
    try:
        return load_object(text, "it", USER_INPUT)
    except NotJson as error:
        if os.path.isfile(text):
            raise InvalidInput(
                "it is a file's name; to add its rows, put --file before it"
            ) from None
        raise InvalidInput(f"{error}; quote it for the shell, as in '{{\"order\": 7}}'") from None


def _delimiter(text: str) -> str:
    mark = "\t" if text.lower() in ("tab", r"\t") else text
    if len(mark) != 1 or mark in '"\r\n':
        raise InvalidInput(f"{text!r} is not a delimiter; give one character, such as ';', or tab")
    return mark


def _columns(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    given = [name for name in names if name]
    if not given or len(set(given)) < len(given):
        raise InvalidInput("give each column a name of its own, as in order,customer,total")
    return names


JSON = Parsed("json", _json_object)


@click.command()
@click.argument("model", shell_complete=options.complete_model)
@click.argument("payload", type=JSON, required=False, metavar="[JSON]")
@click.option(
    "--category",
    "run_category",
    metavar="NAME",
    shell_complete=options.complete_category,
    help="Tasks of one category run one at a time, in order. Default: default.",
)
@click.option("--priority", type=int, metavar="N", help="Higher runs first. Default: 0.")
@click.option("--delay", type=DURATION, help="Not before this much later, as in 10m.")
@click.option("--at", metavar="WHEN", help='Not before this, as in "2027-01-31 22:00+01:00".')
@click.option("--deadline", metavar="WHEN", help="Fail for good if it is unfinished by then.")
@click.option(
    "--timezone",
    metavar="ZONE",
    help="The zone of a WHEN that has no offset. Needed unless this machine is on UTC.",
)
@click.option("--max-executions", type=int, metavar="N", help="Trials allowed; 0 is no limit.")
@click.option("--timeout", type=DURATION, help="Time allowed per trial.")
@click.option(
    "--unique",
    "unique_key",
    metavar="KEY",
    help="If an unfinished task of this model has this key, add nothing and print that task's id.",
)
@click.option("--unique-for", type=DURATION, help="Hold the key for at least this long.")
@click.option(
    "--debounce",
    type=DURATION,
    help="With --unique: start this long after the key's last add, with the last payload.",
)
@click.option(
    "--debounce-max", type=DURATION, help="But start no later than this after the first add."
)
@click.option("--break-on-child-fail", is_flag=True, help="Fail as soon as a child does.")
@click.option("--meta", "meta_data", type=JSON, help="Its meta_data, which children inherit.")
@click.option("--wait", is_flag=True, help="Wait, and print the result as JSON or the error.")
@click.option("--no-check", is_flag=True, help="Accept a MODEL that is not a service here.")
@click.option(
    "--file",
    type=click.Path(allow_dash=True, readable=False),
    metavar="FILE",
    help="Add a task per JSON Lines line, JSON array item or CSV row, all or nothing. - is stdin.",
)
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["csv", "json", "jsonl"], case_sensitive=False),
    help="The file's format. Default: by its name, else by its first character.",
)
@click.option("--encoding", metavar="NAME", help="The file's encoding, if it is not Unicode.")
@click.option(
    "--delimiter", type=Parsed("char", _delimiter), help="What separates the cells of a CSV row."
)
@click.option(
    "--skip-lines", type=click.IntRange(0), metavar="N", help="Lines to ignore above the header."
)
@click.option(
    "--columns",
    type=Parsed("a,b", _columns),
    help="Names for the columns of a CSV file without a header. An empty name drops a column.",
)
@click.option(
    "--as-is", is_flag=True, help="Accept CSV rows that look like a title, units or a footer."
)
@click.option("--dry-run", is_flag=True, help="Print the payloads as read, and add nothing.")
@options.as_json
@click.pass_obj
def add(
    app: App,
    /,
    at: str | None,
    deadline: str | None,
    timezone: str | None,
    wait: bool,
    no_check: bool,
    file: str | None,
    dry_run: bool,
    as_json: bool,
    **task: Any,
) -> None:
    """Add a task and print its id, or add a file of them.

    MODEL is the id of the service that runs it, and JSON is its payload.

    \b
    Example:
      queue add shop.label '{"order": 7}' --category order:7
      queue add shop.notify --file customers.csv --delay 10m
    """
    from queued.domain.new_task import new_task

    reading = {name: task.pop(name) for name in _FILE_OPTIONS}
    _refuse_combinations(task, reading, file=file, wait=wait, at=at)
    task["run_at"] = _read_instant("--at", at, timezone)
    task["deadline"] = _read_instant("--deadline", deadline, timezone)
    task["break_on_child_fail"] = task["break_on_child_fail"] or None
    task = {name: value for name, value in task.items() if value is not None}
    checked = new_task(task)
    if not no_check:
        check_model(app, task["model"])
    if file is not None:
        from queued.cli.add_file import add_file

        count = add_file(app, task, file, dry_run=dry_run, **reading)
        if dry_run:
            remark(f"Would add {counted(count, 'task')}.")
        else:
            report(as_json, {"added": count}, f"Added {counted(count, 'task')}.")
    elif dry_run:
        say(checked.get("payload", "{}"))
    elif wait:
        _wait(app, app.queue.add(**task), as_json)
    else:
        task_id = app.queue.add(**task)
        report(as_json, {"id": task_id}, str(task_id))


def _refuse_combinations(
    task: dict[str, Any], reading: dict[str, Any], *, file: str | None, wait: bool, at: str | None
) -> None:
    if at is not None and task["delay"] is not None:
        raise InvalidInput("give --delay or --at, not both")
    if task["unique_for"] is not None and task["unique_key"] is None:
        raise InvalidInput("--unique-for needs --unique KEY")
    if task["debounce"] is not None:
        if task["unique_key"] is None:
            raise InvalidInput("--debounce needs --unique KEY")
        others = {"--delay": task["delay"], "--at": at, "--unique-for": task["unique_for"]}
        for flag, value in others.items():
            if value is not None:
                raise InvalidInput(f"give --debounce or {flag}, not both")
    elif task["debounce_max"] is not None:
        raise InvalidInput("--debounce-max needs --debounce")
    if file is None:
        if any(reading.values()):
            raise InvalidInput(
                "--format, --encoding, --delimiter, --skip-lines, --columns and --as-is need --file"
            )
    elif task["payload"] is not None:
        raise InvalidInput("give JSON or --file, not both")
    elif task["unique_key"] is not None:
        kept = "first" if task["debounce"] is None else "last"
        raise InvalidInput(f"--unique with --file would keep only the {kept} row; leave one out")
    elif wait:
        raise InvalidInput("--wait is for one task; follow a file with `queue status --watch`")


def check_model(app: App, model: str) -> None:
    try:
        if app.may_have_service(model):
            return
    except ConfigError as error:
        raise ConfigError(f"{error}. To add the task all the same, give --no-check") from None
    known = [service.model for service in app.services]
    remedy = suggest(model, known) or "; `queue services` lists them."
    raise InvalidInput(
        f'there is no service "{model}"{remedy} If it runs elsewhere, give --no-check.'
    )


def _wait(app: App, task_id: int, as_json: bool) -> None:
    """Wait for the task and print its result. With --json, print the task, however it ended."""
    remark(f"Waiting for task {task_id}.")
    try:
        waiting = app.queue.details(task_id).waiting_for
        if waiting and waiting.reason in _LONG_WAITS:
            remark(f"It cannot start yet: {waiting.message}")
        result = app.queue.wait(task_id)
    except TaskFailed as error:
        if as_json:
            say_json(error.task)
        raise
    except KeyboardInterrupt:
        remark(f"Task {task_id} stays in the queue; `queue cancel {task_id}` stops it.")
        raise
    say_json(app.queue.get(task_id) if as_json else result)


def _read_instant(option: str, text: str | None, zone: str | None) -> datetime | None:
    """Parse `--at` or `--deadline`. A time that could mean two instants is refused."""
    from queued.parsing.times import parse_instant

    if text is None:
        return None
    try:
        instant = parse_instant(text, _UNSTATED)
        if instant.tzinfo is _UNSTATED:
            instant = _in_zone(instant.replace(tzinfo=None), zone)
            remark(f"{option} is {utc(instant)}.")
    except InvalidInput as error:
        instead = (
            f". For a length of time, use {_DURATION_OPTIONS[option]}" if _is_duration(text) else ""
        )
        raise InvalidInput(f"{option}: {error}{instead}") from None
    if instant < datetime.now(UTC):
        remark(f"{option} is in the past.")
    return instant


def _is_duration(text: str) -> bool:
    from queued.parsing.times import parse_duration

    try:
        parse_duration(text)
    except InvalidInput:
        return False
    return ":" not in text


def _in_zone(clock: datetime, zone_name: str | None) -> datetime:
    from queued.config.fields import parse_zone

    if zone_name is None:
        if (local := clock.astimezone()).utcoffset():
            raise InvalidInput(
                f'"{clock}" could be UTC or this machine\'s time; give --timezone (UTC, '
                f'Europe/Paris), or an offset as in "{local}"'
            )
        return clock.replace(tzinfo=UTC)
    first, second = (clock.replace(tzinfo=parse_zone(zone_name), fold=fold) for fold in (0, 1))
    if first.utcoffset() != second.utcoffset():
        raise InvalidInput(
            f'the clocks in {zone_name} skip or repeat "{clock}"; give an offset, as in "{first}"'
        )
    return first
