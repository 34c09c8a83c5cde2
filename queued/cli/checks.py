"""Runs the checks of `queue doctor`. Every warning and problem ends with its remedy."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from queued.cli.app import App
from queued.cli.output import duration
from queued.domain.rules import Rules
from queued.errors import QueuedError, suggest
from queued.formatting import counted, some
from queued.parsing.patterns import entry_for
from queued.reports.overview import described
from queued.store import schema, shared_rules
from queued.store.tables import CURRENT_VERSION

OK = "ok"
WARNING = "warning"
PROBLEM = "problem"
OLD_TRANSACTION_SECONDS = 300.0
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "9p", "fuse.sshfs")

Results = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class Finding:
    """Holds one result of a check."""

    check: str
    level: str
    message: str


def run_checks(app: App) -> Iterator[Finding]:
    """Run the checks in order, and skip those that depend on one that failed."""

    def run(name: str, check: Callable[[App], Results]) -> list[Finding]:
        found = []
        try:
            for level, message in check(app):
                found.append(Finding(name, level, message))
        except QueuedError as error:
            found.append(Finding(name, PROBLEM, str(error)))
        return found

    yield from (found := run("configuration", _configuration))
    if found[-1].level == PROBLEM:
        return
    yield from run("services", _services)
    yield from run("locks", _locks)
    if app.config.rabbitmq:
        yield from run("broker", _broker)
    for name, check in ("database", _database), ("schema", _schema):
        yield from (found := run(name, check))
        if found[0].level != OK:
            return
    yield from run("processors", _processors)
    yield from run("tasks", _tasks)
    if not app.database.backend.capabilities.is_file:
        yield from run("transactions", _transactions)


def _configuration(app: App) -> Results:
    config = app.config
    _ = app.database
    yield OK, str(config.file or f"the defaults; there is no queued.toml in {config.folder}")
    if hint := app.configuration_hint():
        yield WARNING, hint
    for pattern in config.categories:
        if "*" in pattern[:-1]:
            yield WARNING, f'only a trailing * is a pattern; rename [categories."{pattern}"]'


def _services(app: App) -> Results:
    config = app.config
    known = {each.model: each.options for each in app.services}
    rules = config.rules(known)
    if known:
        yield OK, f"{counted(len(known), 'service')}: {some(list(known), 5)}"
    else:
        yield WARNING, "there are none, so a processor here can run nothing; set imports"
    named = dict.fromkeys(rules.failure_handlers(), "on_failure")
    named |= {each.model: f"[schedules.{name}]" for name, each in config.schedules.items()}
    if config.rabbitmq:
        named |= {each.model: "[[rabbitmq.consume]]" for each in config.rabbitmq.consume}
    for model, where in named.items():
        if entry_for(known, model) is None:
            remedy = suggest(model, known) or "; add its module to imports"
            yield WARNING, f'{where} names "{model}", which is not a service here{remedy}'


def _locks(app: App) -> Results:
    # No lock is tried: holding one for an instant would turn away a processor that is starting.
    folder = app.config.state_path
    existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise QueuedError(f"cannot make files in {existing}; chown it, or change state_dir")
    unusable = [
        file
        for file in sorted([*folder.glob("*.lock"), *folder.glob("*.guard")])
        if not file.is_file() or not os.access(file, os.W_OK)
    ]
    for file in unusable:
        yield PROBLEM, f"cannot lock {file}; chown it, or remove it while nothing runs"
    if kind := _network_file_system(existing):
        yield WARNING, f"{folder} is on {kind}, where locks are unreliable; use a local state_dir"
    elif not unusable:
        yield OK, f"{folder} is writable"


def _network_file_system(path: Path) -> str | None:
    import psutil

    mounts = [m for m in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(m[1])]
    kind = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    return kind if kind.startswith(_NETWORK_FILE_SYSTEMS) else None


def _broker(app: App) -> Results:
    from queued.rabbitmq.connection import check_broker

    assert app.config.rabbitmq
    yield OK, check_broker(app.config.rabbitmq)


def _database(app: App) -> Results:
    database = app.database
    if app.database_is_missing():
        yield WARNING, f"{database} does not exist yet; `queue db upgrade` creates it"
        return
    with database.session() as session:
        yield OK, f"{database} ({database.backend.version(session)})"
    for bug in database.backend.known_bugs():
        yield WARNING, bug


def _schema(app: App) -> Results:
    with app.database.session() as session:
        version = schema.stored_version(app.database, session)
    if version is None and app.config.auto_migrate:
        yield WARNING, "there are no tables yet; `queue db upgrade` or any first use creates them"
    elif version is None:
        yield PROBLEM, "the tables are missing; run `queue db upgrade`"
    elif version == CURRENT_VERSION:
        yield OK, f"version {version}"
    elif app.config.auto_migrate:
        remedy = "once no older processor runs, `queue db upgrade` or any first use upgrades them"
        yield WARNING, f"version {version}; {remedy}"
    else:
        yield PROBLEM, f"version {version} is too old for this release; run `queue db upgrade`"


def _processors(app: App) -> Results:
    if alive := [each.name for each in app.queue.processors() if each.alive]:
        yield OK, f"{len(alive)} alive: {some(alive)}"
    else:
        yield WARNING, "none is alive; start `queue processor`, unless cron does"
    with app.database.session() as session:
        shared = shared_rules.read(session)
    if alive and shared != Rules() and (differing := shared.disagreements(app.config.rules())):
        remedy = "send them SIGHUP, and give every host the same file"
        yield WARNING, f"they use other settings for {some(differing)}; {remedy}"


def _tasks(app: App) -> Results:
    status = app.queue.status()
    # What makes `queue health` fail is a problem here too.
    complaints = [each for processor in status.processors for each in processor.complaints()]
    problems = {each[0].upper() + each[1:] for each in (*complaints, *described(status.problems))}
    notes = list(status.notes)
    if status.paused:
        notes.append(f"{some(status.paused)} is paused; `queue resume` lifts that")
    if status.unsent_messages:
        unsent = counted(status.unsent_messages, "message")
        notes.append(f"{unsent} not yet sent to the broker; a processor with [rabbitmq] sends them")
    if failed := sum(line.counts["Error"] for line in status.categories):
        notes.append(f"{counted(failed, 'task')} in Error; `queue errors` shows why")
    found = [(PROBLEM if note in problems else WARNING, note) for note in notes]
    yield from found or [(OK, "nothing is stuck")]


def _transactions(app: App) -> Results:
    with app.database.session() as session:
        old = app.database.backend.old_transactions(session, OLD_TRANSACTION_SECONDS)
    if old is None:
        yield OK, "not checked, since only a user with the PROCESS privilege can see them"
        return
    for statement, age in old:
        harm = "holds up vacuum, which slows the queue"
        remedy = f"end it, if need be with {statement}"
        yield WARNING, f"one open for {duration(age)} {harm}; {remedy}"
    if not old:
        yield OK, "none is old enough to hold up vacuum"
