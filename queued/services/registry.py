"""Registers and loads services. A task can name only these, and never something to import."""

import dataclasses
import inspect
import os
import re
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context, copy_context
from dataclasses import replace
from functools import cached_property
from pkgutil import resolve_name
from types import ModuleType, NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, Union, get_args, get_origin

from queued.domain.chunks import MAX_CHUNK
from queued.domain.new_task import check_timeout
from queued.domain.retry import check_backoff_factor
from queued.domain.services import ServiceSource, Sources, Supervision, remember, service_id
from queued.errors import ConfigError, InvalidInput, InvalidPayload, suggest
from queued.parsing.patterns import best_match, is_prefix
from queued.parsing.times import Duration, parse_duration
from queued.payloads.values import check_integer, check_isolation_level, check_name
from queued.services import baseline
from queued.services.loop import await_if_needed
from queued.services.payloads import is_plain, validator
from queued.services.service import Framework, Service, check_arguments, describe
from queued.services.task import Task

if TYPE_CHECKING:
    from queued.services.commands.resident import ResidentProgram

ENTRY_POINT_GROUP = "queued.services"
_HOW_TO_DECLARE = "; give it a target, or add its module to imports"
_IMPORT_MACHINERY = re.compile(
    r"^<|/(importlib/\w+|pkgutil|contextlib|queued/(services|domain|parsing|payloads)/[\w/]+)\.py$"
)

Target = TypeVar("Target", bound=Callable[..., Any])

_declared: dict[str, Service] = {}


def service(
    model: str,
    *,
    max_executions: int | None = None,
    timeout: Duration | None = None,
    backoff: Duration | None = None,
    backoff_factor: float | None = None,
    max_backoff: Duration | None = None,
    on_failure: object = None,
    limit: str | Sequence[str] | None = None,
    transactional: bool = False,
    isolation_level: str | None = None,
    shared: bool | None = None,
    chunk: int | None = None,
    chunk_wait: Duration | None = None,
    processors: str | Sequence[str] | None = None,
) -> Callable[[Target], Target]:
    """Register a class or function to run the tasks of `model`. It is returned unchanged."""
    if callable(model):
        raise InvalidInput('@service needs an id, as in @service("shop.label")')
    model = check_name(model, "a service's id")
    options = {
        "max_executions": (
            None if max_executions is None else check_integer(max_executions, "max_executions", 0)
        ),
        "timeout": None if timeout is None else check_timeout(timeout, "timeout"),
        "backoff": None if backoff is None else parse_duration(backoff),
        "backoff_factor": None if backoff_factor is None else check_backoff_factor(backoff_factor),
        "max_backoff": None if max_backoff is None else parse_duration(max_backoff),
        "on_failure": None if on_failure is None else service_id(on_failure, "on_failure"),
        "limit": None if limit is None else _check_names(limit, "limit"),
        "transactional": True if transactional else None,
        "isolation_level": (
            None if isolation_level is None else check_isolation_level(isolation_level)
        ),
        "shared": None if shared is None else bool(shared),
        "chunk": None if chunk is None else _check_chunk(chunk),
        "chunk_wait": None if chunk_wait is None else parse_duration(chunk_wait),
        "processors": None if processors is None else _check_names(processors, "processors"),
    }

    def register(target: Target) -> Target:
        known = _declared.get(model)
        if known and not _is_same_code(known.target, target):
            raise ConfigError(
                f'service "{model}" is declared by both {describe(known.target)} and '
                f"{describe(target)}; give one of them another id"
            )
        given = {name: value for name, value in options.items() if value is not None}
        _declared[model] = Service(model, target, given)
        remember(
            target, model, PayloadChecker(_declared[model]), _declared[model].result_function()
        )
        return target

    return register


def _check_names(given: object, what: str) -> list[str]:
    return [
        check_name(each, what) for each in (given if isinstance(given, list | tuple) else [given])
    ]


def _check_chunk(given: object) -> int:
    if (size := check_integer(given, "chunk", 1)) > MAX_CHUNK:
        raise InvalidInput(f"chunk must be at most {MAX_CHUNK:,}, not {size:,}")
    return size


def _is_same_code(first: Any, second: Any) -> bool:
    """Tell whether both are one definition, whose module was reloaded or is also the script."""
    (home, _, name), (other_home, _, other_name) = (
        describe(target).partition(":") for target in (first, second)
    )
    return name == other_name and (home == other_home or "__main__" in (home, other_home))


def declared_for(target: object) -> Service | None:
    """Return the service that `@service` registered for this class or function."""
    return next((known for known in _declared.values() if known.target is target), None)


def declared_services() -> dict[str, Service]:
    """Return all that `@service` has registered so far, by model."""
    return dict(_declared)


def with_entry_points(sources: Sources) -> Sources:
    """Add the installed entry points. The processor does this, so that workers import less."""
    from importlib.metadata import entry_points

    found = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
    return replace(sources, entry_points=found)


class Registry:
    """Imports the services and hooks of a configuration, and holds them."""

    def __init__(self, sources: Sources) -> None:
        # It goes last, so that a queue.py or signal.py of the user's cannot hide the standard one.
        if sources.folder not in sys.path:
            sys.path.append(sources.folder)
        hooks = sources.hooks
        targets = [settings.target for settings in sources.services.values()]
        for reference in filter(None, [*sources.imports, *hooks.values(), *targets]):
            _check_module_name(reference.partition(":")[0], sources.folder)
        framework: Framework | None = None
        if sources.framework:
            with _loading("the project"):
                framework = resolve_name(sources.framework)()
        if start := _resolve_hook(hooks, "worker_start"):
            with _loading(f'the worker_start hook "{hooks["worker_start"]}"'):
                _call_start_hook(start)
        # They run only once `prepare` has been called on them.
        self.programs: list[ResidentProgram] = []
        self.services = _load_services(sources, self.programs)
        self.around_task = _resolve_hook(hooks, "around_task")
        self.worker_stop = _resolve_hook(hooks, "worker_stop")
        for known in self.services.values():
            known.check()
        if framework:
            self.services = {model: framework.adapt(each) for model, each in self.services.items()}
            self.around_task = self.around_task and framework.adapt_hook(self.around_task)

    def prepare_programs(self, supervision: Supervision) -> None:
        """Start or replace the resident commands that need it, or raise ConfigError."""
        for program in self.programs:
            program.prepare(supervision)

    def stop_programs(self) -> None:
        for program in self.programs:
            program.stop()

    def options(self) -> dict[str, dict[str, Any]]:
        return {model: known.options for model, known in self.services.items()}


def _call_start_hook(start: Callable[[], Any]) -> None:
    """Call the hook. An async one has a context of its own, whose variables are kept."""

    async def context_after(started: Awaitable[Any]) -> Context:
        await started
        return copy_context()

    if isinstance(started := start(), Awaitable):
        baseline.apply(await_if_needed(context_after(started)))


def _load_services(sources: Sources, programs: "list[ResidentProgram]") -> dict[str, Service]:
    services: dict[str, Service] = {}
    for module in sources.imports:
        with _loading(f'"{module}" from imports'):
            __import__(module)
    for model, reference in sources.entry_points.items():
        with _loading(f'the entry point "{model} = {reference}"'):
            target = resolve_name(reference)
            if not isinstance(target, ModuleType) and not declared_for(target):
                services[model] = Service(model, target)
    targets = {}
    for model, settings in sources.services.items():
        if settings.target:
            with _loading(f'the target "{settings.target}" of service "{model}"'):
                targets[model] = resolve_name(settings.target)
    services |= _declared
    for model, settings in sources.services.items():
        inherited = {}
        if not (settings.command or model in targets or model in services):
            if (prefix := best_match(_command_prefixes(sources), model)) is None:
                remedy = suggest(model, services) or _HOW_TO_DECLARE
                raise ConfigError(f'[services."{model}"] names no service that is declared{remedy}')
            inherited, general = {"inherits": prefix}, sources.services[prefix]
            settings = replace(general, chunk=settings.chunk or general.chunk)
        if settings.command:
            targets[model] = _command(settings, sources.folder, programs)
        target = targets.get(model) or services[model].target
        known = services.get(model) or declared_for(target)
        declared = (known.declared if known else {}) | inherited
        declared = declared | {"chunk": settings.chunk} if settings.chunk else declared
        services[model] = Service(model, target, declared, settings.args)
    return services


def _command_prefixes(sources: Sources) -> list[str]:
    return [name for name, each in sources.services.items() if each.command and is_prefix(name)]


def _command(source: ServiceSource, folder: str, programs: "list[ResidentProgram]") -> Any:
    """Return a command's target. Resident commands that are alike share one of `programs`."""
    assert source.command
    if source.max_tasks is None:
        from queued.services.commands.program import Command

        return Command(source.command, folder, source.steps, source.env)
    from queued.services.commands.resident import ResidentCommand, ResidentProgram

    program = next((each for each in programs if each.is_for(source)), None)
    if program is None:
        program = ResidentProgram(source, folder)
        programs.append(program)
    return ResidentCommand(program, bool(source.chunk))


def _check_module_name(module: str, folder: str) -> None:
    if module.endswith(".py") and os.path.isfile(os.path.join(folder, module)):
        dotted = os.path.normpath(module).removesuffix(".py").replace(os.sep, ".")
        raise ConfigError(
            f'the configuration names modules, not files: write "{dotted}" for "{module}"'
        )
    top, path = module.partition(".")[0], os.path.join(folder, *module.split("."))
    files = f"{path}.py", os.path.join(path, "__init__.py")
    if top in sys.stdlib_module_names and any(map(os.path.isfile, files)):
        raise ConfigError(
            f'"{module}" in the configuration would load "{top}" from the standard library; '
            "give your module another name"
        )


def _resolve_hook(hooks: dict[str, str | None], name: str) -> Callable[..., Any] | None:
    if not (reference := hooks[name]):
        return None
    with _loading(f'the {name} hook "{reference}"'):
        hook: Callable[..., Any] = resolve_name(reference)
    if not callable(hook):
        raise ConfigError(f'the {name} hook "{reference}" is not a function')
    if inspect.isgeneratorfunction(hook) or inspect.isasyncgenfunction(hook):
        remedy = "put @contextlib.contextmanager or @contextlib.asynccontextmanager above it"
        remedy = remedy if name == "around_task" else "take its yield out"
        raise ConfigError(f'the {name} hook "{reference}" is a bare generator; {remedy}')
    arguments = ["task"] if name == "around_task" else []
    try:
        check_arguments(hook, *arguments)
    except TypeError as error:
        raise ConfigError(
            f'the {name} hook "{reference}" cannot be called as {name}({", ".join(arguments)}): '
            f"{error}"
        ) from None
    return hook


@contextmanager
def _loading(what: str) -> Iterator[None]:
    """Turn an error in the user's code into a ConfigError that says where it happened."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not _IMPORT_MACHINERY.search(frame.filename)]
        where = f" (at {theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
        raise ConfigError(
            f"cannot load {what}: {type(error).__name__}: {error}{where}; "
            "fix the error, or correct the name in the configuration"
        ) from None


class PayloadChecker:
    """Refuses the payloads that a service would fail on, and those meant for another service.

    It checks a payload as it is added, when the caller has named the service by its code.
    """

    def __init__(self, service: Service) -> None:
        self._service = service

    def __call__(self, payload: object, text: str) -> None:
        wanted = self._wanted
        if wanted is None:
            if text != "{}":
                raise InvalidInput("it takes no payload; leave it out, or give it a parameter")
        elif wanted is not Task and not is_plain(wanted):
            _check_class(payload, wanted)
            try:
                self._validate(text)
            except InvalidPayload as error:
                raise InvalidInput(str(error)) from None

    @cached_property
    def _wanted(self) -> Any:
        try:
            return self._service.payload_type()
        except ConfigError:
            # The first parameter may be filled from `args`, which only a processor knows.
            return Any

    @cached_property
    def _validate(self) -> Callable[[str], Any]:
        return validator(self._wanted)


def _check_class(payload: object, wanted: Any) -> None:
    """Refuse a dataclass or model of another class, even if its fields happen to fit."""
    classes = tuple(_classes(wanted))
    if all(map(_has_fields, (type(payload), *classes))) and not isinstance(payload, classes):
        names = " or ".join(each.__name__ for each in classes)
        raise InvalidInput(f"payload must be {names}, not {type(payload).__name__}")


def _classes(annotation: Any) -> list[Any]:
    """Return the alternatives that an annotation allows, without type arguments and None."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _classes(arguments[0])
    if origin in (Union, UnionType):
        return [each for member in arguments for each in _classes(member)]
    if generic := getattr(annotation, "__pydantic_generic_metadata__", None):
        origin = generic["origin"]
    return [] if annotation is NoneType else [origin or annotation]


def _has_fields(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "model_fields")
