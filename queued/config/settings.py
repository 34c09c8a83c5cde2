"""Defines every setting, with its default and its meaning."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    field_validator,
    model_validator,
)

from queued.config.fields import (
    ANY_CASE,
    ONE_OR_MORE,
    Count,
    CronLine,
    Integer,
    Memory,
    Name,
    Payload,
    PositiveSeconds,
    RateText,
    Seconds,
    Section,
    Target,
    WindowText,
    Zone,
)
from queued.domain.chunks import MAX_CHUNK
from queued.domain.execution import Policy
from queued.domain.message import ROUTING_KEYS, check_broker_name
from queued.domain.retry import check_backoff_factor
from queued.domain.rules import Options, Rules, names_in
from queued.domain.services import ServiceSource, Sources
from queued.domain.task_log import KeepLogs
from queued.errors import ConfigError, suggest
from queued.parsing.patterns import is_prefix
from queued.parsing.urls import file_url
from queued.payloads.values import (
    MAX_INTEGER,
    MAX_NAME_LENGTH,
    check_isolation_level,
    is_schema_name,
)

_DEFAULT = Policy()

Event = Literal["task.complete", "task.error", "task.cancelled"]
BrokerName = Annotated[str, AfterValidator(lambda name: check_broker_name(name, "the name"))]

# Leaves room for the names that are derived from it.
_MAX_EXCHANGE_BYTES = 200


class ProcessorSettings(Section):
    """Holds `[processor]`: the daemon's own settings."""

    workers: Count = Field(4, description="Worker processes, started as needed.")
    shared_workers: Count = Field(
        2, description="Further processes, started as needed, for shared tasks only."
    )
    tasks_per_worker: Count = Field(100, description="The most tasks at once in each of those.")
    poll_interval: PositiveSeconds = Field(
        1, description="How often to check for new tasks when no notification arrives."
    )
    lease: Seconds = Field(
        30, ge=1, description="How long a silent processor keeps its tasks before a takeover."
    )
    shutdown_timeout: Seconds = Field(
        30, description="How long running tasks may go on after SIGTERM."
    )
    import_timeout: PositiveSeconds = Field(
        600,
        description="How long a worker may take to load the services. After 30 seconds, or at this "
        "limit, an error says where it is stuck.",
    )
    unknown_service_wait: Seconds | None = Field(
        None,
        description="How long a task whose model this processor does not know waits, in its place, "
        "for a processor that does. Unset, its trial fails at once.",
    )
    batch_size: Count = Field(
        500,
        description="The most tasks that share a commit. Set it to 1 to commit each separately.",
    )
    max_worker_memory: Memory | None = Field(
        None, description="A worker that has grown past this is replaced between tasks."
    )
    keep_finished: Seconds | None = Field(
        None, description="Delete finished trees continuously, once they are this old."
    )


class TaskSettings(Section):
    """Holds the keys that `[defaults]`, a category and a service can all set."""

    max_executions: Integer = Field(
        _DEFAULT.max_executions, ge=0, description="Trials (attempts) allowed; 0 is no limit."
    )
    backoff: Seconds = Field(_DEFAULT.backoff, description="The wait before the first retry.")
    backoff_factor: Annotated[float, BeforeValidator(check_backoff_factor)] = Field(
        2, description="Each further wait is this many times the last; 1 keeps it steady."
    )
    max_backoff: Seconds = Field(_DEFAULT.max_backoff, description="The longest such wait.")
    timeout: PositiveSeconds | None = Field(None, description="Time allowed per trial.")
    on_failure: Name | None = Field(
        None, description="The service of a task that is added when an error becomes final."
    )
    limit: Annotated[list[Name], ONE_OR_MORE] | None = Field(
        None, description="The name of the limit in `[limits]` to apply, or a list of several."
    )
    shared: bool = Field(
        False, description="Run beside other tasks in a shared worker. For tasks that mostly wait."
    )


class Defaults(TaskSettings):
    """Holds `[defaults]`."""

    keep_logs: Annotated[KeepLogs, ANY_CASE] = Field(
        "all",
        description="Whose logs are kept: those of `all` trials, of `failed` ones, or `none`.",
    )


class CategorySettings(TaskSettings):
    """Holds one entry of `[categories]`."""

    on_error: Annotated[Literal["continue", "wait", "hold"], ANY_CASE] | None = Field(
        None,
        description="After a failure: `continue`, `wait` for the retries, or `hold` until it "
        "succeeds. If unset, `wait` for a name with a colon and a `concurrency` of 1, else "
        "`continue`.",
    )
    concurrency: Count = Field(
        1, description="Tasks at once, across all hosts. Above 1 gives up order."
    )
    rank: Integer = Field(
        0, ge=-MAX_INTEGER, description="When workers are short, a higher rank goes first."
    )
    windows: Annotated[list[WindowText], ONE_OR_MORE] = Field(
        [], description="When tasks may start; always, if empty."
    )
    timezone: Zone = Field("UTC", description="The zone of `windows`. Under Django, `TIME_ZONE`.")

    @model_validator(mode="after")
    def _refuse_blocking_without_order(self) -> Self:
        if self.on_error in ("wait", "hold") and self.concurrency > 1:
            raise ValueError(f'on_error = "{self.on_error}" needs order, so concurrency must be 1')
        return self


class ServiceSettings(TaskSettings):
    """Holds one entry of `[services]`."""

    target: Target | None = Field(None, description="The class or function, as `module:name`.")
    args: dict[str, Any] = Field(
        {}, repr=False, description="Keyword arguments for the constructor or function."
    )
    command: list[str] | None = Field(
        None, min_length=1, repr=False, description="A program and its arguments, with no shell."
    )
    steps: Annotated[list[Literal["run", "child_tasks_completed", "cleanup"]], ONE_OR_MORE] = Field(
        [], description="The hooks for which `command` is started too, besides `run`."
    )
    resident: bool = Field(False, description="One process of `command` serves many tasks.")
    max_tasks: Count = Field(1000, description="After so many tasks, that process is replaced.")
    env: dict[
        Annotated[str, Field(pattern=r"^[^=\x00]+$")], Annotated[str, Field(pattern=r"^[^\x00]*$")]
    ] = Field({}, repr=False, description="Variables to add to the environment of `command`.")
    transactional: bool = Field(
        False, description="Commit what it writes through `task.connection` with its success."
    )
    isolation_level: Annotated[str, AfterValidator(check_isolation_level)] | None = Field(
        None,
        description="Of that transaction: `read committed`, `repeatable read` or `serializable`. "
        "If unset, the database's default.",
    )
    chunk: Count | None = Field(
        None, le=MAX_CHUNK, description="Call it with a list of up to so many tasks at once."
    )
    chunk_wait: Seconds = Field(0, description="How long a chunk that is not full waits for more.")
    processors: Annotated[list[Name], ONE_OR_MORE] = Field(
        [], description="Only processors with such a `--name` run it. A trailing `*` is a prefix."
    )

    @model_validator(mode="after")
    def _refuse_mixed_kinds(self) -> Self:
        if self.command and (self.target or self.args or self.transactional):
            raise ValueError("command cannot be combined with target, args or transactional")
        if self.steps and not self.command:
            raise ValueError("steps is for a command; a class has a method for each of its hooks")
        if (self.resident or self.env) and not self.command:
            raise ValueError("resident and env are for a command; put them beside its command")
        if "max_tasks" in self.model_fields_set and not self.resident:
            raise ValueError("max_tasks is for a resident command; add resident = true")
        if self.resident and self.steps:
            raise ValueError("a resident command says itself which hooks it has; remove steps")
        if self.resident and self.shared:
            raise ValueError("a resident command cannot be shared; raise workers in [processor]")
        return self


class LimitSettings(Section):
    """Holds one entry of `[limits]`."""

    rate: RateText | None = Field(
        None, description="Starts allowed in any such period, as in `5/s`."
    )
    running: Count | None = Field(None, description="The most tasks at once, across all hosts.")
    per: Annotated[Literal["category", "family"], ANY_CASE] | None = Field(
        None, description="Give each category or family its own allowance. If unset, all share one."
    )

    @model_validator(mode="after")
    def _require_rate_or_running(self) -> Self:
        if self.rate is None and self.running is None:
            raise ValueError('it limits nothing; give it rate = "5/s", running = 20, or both')
        return self


class Hooks(Section):
    """Holds `[hooks]`: the functions that each worker calls."""

    worker_start: Target | None = Field(None, description="Called in each worker, before imports.")
    worker_stop: Target | None = Field(None, description="Called when a worker stops gracefully.")
    around_task: Target | None = Field(
        None, description="Given the `Task`; returns a context manager that encloses each step."
    )


class ScheduleSettings(Section):
    """Holds one entry of `[schedules]`."""

    cron: CronLine = Field(description="When it fires: five fields, or six with seconds first.")
    model: Name = Field(description="The service of the task that each tick adds.")
    payload: Payload = Field({}, description="That task's payload.")
    run_category: Name = Field("default", description="That task's category.")
    timezone: Zone = Field("UTC", description="The zone of `cron`. Under Django, `TIME_ZONE`.")


def _check_event(name: object) -> object:
    known = list(ROUTING_KEYS.values())
    if name not in known:
        remedy = suggest(str(name).lower(), known) or f"; the events are {', '.join(known)}"
        raise ValueError(f'"{name}" is not an event{remedy}')
    return name


class Consume(Section):
    """Holds one `[[rabbitmq.consume]]` entry: a queue whose messages become tasks."""

    queue: BrokerName = Field(description="The broker's queue to read.")
    model: Name = Field(description="The service that each message becomes a task for.")
    run_category: Name = Field("default", description="The category of those tasks.")
    deduplicate_for: Seconds = Field(
        86400, description="How long a repeat of a `message_id` adds no second task; 0 is never."
    )
    declare: bool = Field(True, description="Create the queue, as a durable one, if it is missing.")
    arguments: dict[str, bool | int | str] = Field(
        {}, description="The arguments that it is created with, such as `x-queue-type`."
    )
    bind: list[BrokerName] = Field([], description="Routing key patterns to bind the queue with.")
    exchange: BrokerName | None = Field(
        None, description="The exchange to bind it to, if not the one of `[rabbitmq]`."
    )


class RabbitMQ(Section):
    """Holds `[rabbitmq]`: the broker, and what is sent to it and read from it."""

    url: str = Field(repr=False, description="The broker's AMQP URL.")
    exchange: BrokerName = Field("queued", description="The durable topic exchange to publish to.")
    events: list[Annotated[Event, BeforeValidator(_check_event)]] = Field(
        ["task.complete", "task.error", "task.cancelled"], description="The events to send."
    )
    consume: list[Consume] = Field([], description="Queues whose messages become tasks.")

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        try:
            parts = urlsplit(url.strip())
            is_amqp = parts.scheme in ("amqp", "amqps") and parts.hostname and parts.port != 0
            if is_amqp and "@" not in parts.path + parts.query + parts.fragment:
                return url.strip()
        except ValueError:
            pass
        # The URL is not repeated: a password in it may not be recognised as one.
        raise ValueError(
            "it should look like amqp://user:password@host/vhost, or amqps:// for TLS, "
            "with any @, /, ? or # in the password percent-encoded"
        )

    @field_validator("exchange")
    @classmethod
    def _check_exchange(cls, name: str) -> str:
        if len(name.encode()) > _MAX_EXCHANGE_BYTES:
            raise ValueError(f"the name is longer than the limit of {_MAX_EXCHANGE_BYTES} bytes")
        return name

    @field_validator("consume", mode="before")
    @classmethod
    def _refuse_single_brackets(cls, given: object) -> object:
        if isinstance(given, dict):
            raise ValueError("write [[rabbitmq.consume]], with two brackets, for each queue")
        return given

    @field_validator("consume")
    @classmethod
    def _refuse_duplicate_queues(cls, entries: list[Consume]) -> list[Consume]:
        names = [entry.queue for entry in entries]
        if duplicate := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(
                f'the queue "{duplicate}" is named twice; give each entry its own queue'
            )
        return entries


class Config(Section):
    """Holds the whole configuration, and where it was read from."""

    state_dir: Path = Field(
        Path(".queued"), description="The folder for locks and the default SQLite database."
    )
    database_url: str | None = Field(
        None,
        repr=False,
        description="`postgresql://user@host/name`, `mysql://user@host/name` or `sqlite:///file`.",
    )
    schema_name: str | None = Field(
        None,
        alias="schema",
        description="The schema that holds the tables. On MySQL, another database.",
    )
    auto_migrate: bool = Field(
        True, description="If false, only `queue db upgrade` creates or upgrades the tables."
    )
    notify: bool = Field(
        True, description="Wake processors through the database server. If false they poll."
    )
    listen_url: str | None = Field(
        None, repr=False, description="PostgreSQL: a direct URL for LISTEN, behind PgBouncer."
    )
    tracing: bool = Field(
        False,
        description="Carry OpenTelemetry's context with each task, and make each trial a span.",
    )
    imports: Annotated[list[str], ONE_OR_MORE] = Field(
        [], description="Modules that declare services."
    )
    processor: ProcessorSettings = Field(default_factory=ProcessorSettings.model_construct)
    defaults: Defaults = Field(default_factory=Defaults.model_construct)
    categories: dict[Name, CategorySettings] = Field({})
    limits: dict[Name, LimitSettings] = Field({})
    services: dict[Name, ServiceSettings] = Field({})
    hooks: Hooks = Field(default_factory=Hooks.model_construct)
    schedules: dict[Name, ScheduleSettings] = Field({})
    rabbitmq: RabbitMQ | None = None

    _file: Path | None = PrivateAttr(None)
    _folder: Path = PrivateAttr(default=Path())
    _framework: str | None = PrivateAttr(None)
    _zone: str | None = PrivateAttr(None)

    @field_validator("schema_name")
    @classmethod
    def _check_schema(cls, name: str | None) -> str | None:
        if name is not None and not is_schema_name(name):
            raise ValueError('use up to 56 letters, digits and underscores, as in "queued"')
        return name

    @model_validator(mode="after")
    def _check_limit_names(self) -> Self:
        sections: dict[str, TaskSettings] = {"[defaults]": self.defaults}
        sections |= {f'[categories."{name}"]': given for name, given in self.categories.items()}
        sections |= {f'[services."{name}"]': given for name, given in self.services.items()}
        for where, section in sections.items():
            if problem := self._unknown_limit(section.limit):
                raise ValueError(f"{where} {problem}")
        return self

    @model_validator(mode="after")
    def _check_prefixes(self) -> Self:
        for name, settings in self.services.items():
            if is_prefix(name) and not settings.command:
                raise ValueError(f'[services."{name}"] ends in *, so it needs a command')
        return self

    def _unknown_limit(self, given: str | list[str] | None) -> str | None:
        names = names_in(given)
        for limit in (name for name in names if name not in self.limits):
            remedy = suggest(limit, self.limits) or f'; add [limits.{limit}] with rate = "5/s"'
            return f'names the unknown limit "{limit}"{remedy}'
        if len(" ".join(names)) > MAX_NAME_LENGTH:
            return f"has limits whose names total over {MAX_NAME_LENGTH} characters; shorten them"
        return None

    def set_origin(
        self, file: Path | None, folder: Path, framework: str | None = None, zone: str | None = None
    ) -> None:
        """Note where it was read from. `framework` is as in `Sources`."""
        self._file = file
        self._folder = folder
        self._framework = framework
        self._zone = zone

    @property
    def framework_zone(self) -> str | None:
        """Return the application's own time zone, if its framework has a setting for that."""
        return self._zone

    @property
    def file(self) -> Path | None:
        return self._file

    @property
    def folder(self) -> Path:
        """Return the folder where relative paths start. Modules are also imported from it."""
        return self._folder.absolute()

    @property
    def state_path(self) -> Path:
        return self.folder / self.state_dir.expanduser()

    @property
    def url(self) -> str:
        return self.database_url or file_url(self.state_path / "queue.db")

    def rules(self, declared: dict[str, Options] | None = None) -> Rules:
        """Return the rules, with `[services]` overriding what the services declare in code."""
        given = {
            name: settings.model_dump(exclude_unset=True, include={*Policy._fields, "resident"})
            for name, settings in self.services.items()
        }
        services = dict(declared or {})
        for name, own in given.items():
            options = services.get(name, {})
            services[name] = options | given.get(options.get("inherits", ""), {}) | own
        for name, options in services.items():
            if problem := self._unknown_limit(options.get("limit")):
                raise ConfigError(f'service "{name}" {problem}')
            if declared and options.get("chunk_wait") and not options.get("chunk"):
                raise ConfigError(f'service "{name}" has chunk_wait, but no chunk; add chunk = 100')
        return Rules(
            defaults=self.defaults.model_dump(exclude_unset=True),
            categories={
                name: settings.model_dump(exclude_unset=True)
                for name, settings in self.categories.items()
            },
            services=services,
            loaded=sorted(declared or ()),
            limits={name: each.model_dump(exclude_none=True) for name, each in self.limits.items()},
            events=list(self.rabbitmq.events) if self.rabbitmq else [],
        )

    def service_sources(self) -> Sources:
        """Return where the services come from, as plain data for a worker."""
        services = {
            name: ServiceSource(
                settings.target,
                settings.command,
                settings.args,
                tuple(settings.steps),
                settings.chunk,
                settings.env,
                settings.max_tasks if settings.resident else None,
            )
            for name, settings in self.services.items()
        }
        hooks = self.hooks.model_dump()
        return Sources(str(self.folder), self.imports, hooks, services, framework=self._framework)
