"""Finds and reads the configuration file, and explains what is wrong with it.

No line of the file is ever quoted: it may hold a password.
"""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from queued.config.fields import Section, UnknownKey
from queued.config.settings import (
    CategorySettings,
    Config,
    ProcessorSettings,
    ServiceSettings,
    TaskSettings,
)
from queued.errors import ConfigError, suggest
from queued.parsing.urls import anchor_url, database_file

_DEFAULT_FILES = ("queued.toml", "config.toml")
_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")

KeyPath = tuple[str | int, ...]

_NAMED_SECTIONS = ("categories", "limits", "services", "schedules")
_PLACES: dict[str, type[Section]] = {
    "at the top, above the first [section]": Config,
    "in [processor]": ProcessorSettings,
    "in [defaults], a category or a service": TaskSettings,
    'in a category, such as [categories."order:*"]': CategorySettings,
    'in a service, such as [services."shop.label"]': ServiceSettings,
}
_EXPECTED = {
    "model_type": "it should be a table",
    "dict_type": "it should be a table",
    "list_type": 'it should be a list, such as ["a", "b"]',
    "string_type": 'it should be text in "quotes"',
    "path_type": 'it should be a path in "quotes"',
    "int_parsing": "it should be a whole number",
    "int_from_float": "it should be a whole number",
    "bool_parsing": "it should be true or false",
    "byte_size": 'it should be a size such as "512MB"',
    "byte_size_unit": 'it should be a size such as "512MB"',
}
_SYNTAX_REMEDY = (
    'retype that line: each key = value comes once, text is in straight "quotes" as in "10m", a '
    "backslash in 'single quotes', a switch is true or false, and a section is named as in "
    '[categories."order:*"]'
)


def load_config(
    path: str | os.PathLike[str] | None = None, database_url: str | None = None
) -> Config:
    """Load the configuration.

    The arguments win over QUEUED_CONFIG and QUEUED_DATABASE_URL, and those over the file.
    """
    named = path or os.environ.get("QUEUED_CONFIG")
    if isinstance(named, str) and "://" in named:
        # The message leaves the URL out, since it may hold a password.
        raise ConfigError(
            "the configuration is a file, not a URL; give a database's URL to --database-url, "
            "or in Python to Queue(url)"
        )
    here = current_folder()
    if not here and not (named and os.path.isabs(named)):
        raise ConfigError(
            "the current folder has been deleted; change to the application's folder again, "
            "or give --config an absolute path"
        )
    file = Path(named) if named else next(filter(Path.is_file, map(Path, _DEFAULT_FILES)), None)
    given = _read(file) if file else {}
    override = database_url or os.environ.get("QUEUED_DATABASE_URL")
    if override:
        given.pop("database_url", None)
    try:
        given = _expand(given, ())
        folder = file.absolute().parent if file else Path.cwd()
        if override:
            given["database_url"] = anchor_url(override, here or folder)
        elif isinstance(given.get("database_url"), str):
            given["database_url"] = anchor_url(given["database_url"], folder)
        config = Config.model_validate(given)
    except ValidationError as error:
        problems = [f"{file}: {explain(problem)}" for problem in error.errors()]
        if (
            not named
            and file == Path("config.toml")
            and given.keys().isdisjoint(Config.key_names())
        ):
            problems.append("If that file is another program's, create queued.toml: it goes first.")
        raise ConfigError("\n".join(problems)) from None
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    config.set_origin(file and file.absolute(), folder)
    if not file and not override:
        _refuse_second_queue(config)
    return config


def _refuse_second_queue(config: Config) -> None:
    """Refuse to make a default database below a project, whose processors would never read it."""
    meant = _file_above()
    if meant and not os.path.exists(database_file(config.url) or ""):
        raise ConfigError(
            f"there is no configuration in {config.folder}, but there is {meant}; change to its "
            "folder, or name it with --config or QUEUED_CONFIG. For a separate queue here, create "
            "an empty queued.toml"
        )


def current_folder() -> Path | None:
    """Return the working folder, or None if it has been deleted, as an old release's is."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        return None


def overlooked_file() -> Path | None:
    """Return the file that was probably meant, when the current folder has no configuration."""
    misnamed = (Path(name).absolute() for name in ("queue.toml", "queued.toml.txt"))
    return next(filter(os.path.isfile, misnamed), None) or _file_above()


def _file_above() -> Path | None:
    above = (folder / "queued.toml" for folder in Path.cwd().parents)
    return next(filter(os.path.isfile, above), None)


def _read(file: Path) -> dict[str, Any]:
    try:
        saved = file.read_bytes()
        # Windows may save UTF-16 or a BOM. TOML starts with ASCII, so JSON's detection works.
        return tomllib.loads(saved.decode(json.detect_encoding(saved)))
    except OSError as error:
        raise ConfigError(
            f"cannot read the configuration file {file}: {error.strerror}; check --config"
        ) from None
    except UnicodeDecodeError as error:
        line = saved.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{file}, line {line}: this is not UTF-8; save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{file} is nested too deeply to be read; flatten it") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{file} is not valid TOML: {error}; {_SYNTAX_REMEDY}") from None


def _expand(value: Any, path: tuple[str | int, ...]) -> Any:
    """Replace each `${NAME}` in the values with that environment variable."""

    def substitute(match: re.Match[str]) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            raise ConfigError(
                f"{_locate(path)} needs the environment variable {name}; "
                f"set it, or write ${{{name}:-default}}"
            )
        return os.environ[name]

    if isinstance(value, dict):
        return {key: _expand(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, (*path, index)) for index, item in enumerate(value)]
    return _VARIABLE.sub(substitute, value) if isinstance(value, str) else value


def explain(problem: ErrorDetails) -> str:
    """Say what is wrong with a setting, where it is, and what to write instead."""
    path = problem["loc"]
    cause = problem.get("ctx", {}).get("error")
    is_entry = len(path) == 2 and path[0] in _NAMED_SECTIONS
    if isinstance(cause, UnknownKey):
        where = f" in {_section(path)}" if path else ""
        return f'unknown key "{cause.key}"{where}{_remedy(cause, path, is_entry)}'
    if problem["type"] == "missing":
        return f"{_locate(path)} is required"
    if is_entry and problem["type"] == "model_type":
        return f'{_locate(path)}: each entry is a section of its own, as in [{path[0]}."NAME"]'
    message = str(cause) if cause else problem["msg"].replace("Input should", "it should")
    message = _EXPECTED.get(problem["type"], message)
    if not path:
        return message
    return f"{_section(path) if is_entry else _locate(path)}: {message}"


def _locate(path: KeyPath) -> str:
    *section, key = (part for part in path if isinstance(part, str) and part != "[key]")
    return f"{key} in {_section(tuple(section))}" if section else key


def _remedy(unknown: UnknownKey, path: KeyPath, is_entry: bool) -> str:
    if is_entry and isinstance(unknown.value, dict) and not suggest(unknown.key, unknown.known):
        return f'; put a name with a dot in quotes: [{path[0]}."{path[1]}.{unknown.key}"]'
    for place, section in _PLACES.items():
        if unknown.key in section.key_names():
            return f"; it belongs {place}"
    if unknown.key in ("rate", "rate_limit"):
        return '; put rate = "5/s" in [limits.NAME], and limit = "NAME" in a category or a service'
    if unknown.key in ("retries", "max_retries", "attempts", "max_attempts"):
        return "; write max_executions, which counts the first trial too"
    near = suggest(unknown.key.lower(), unknown.known)
    return near or f"; the keys are {', '.join(unknown.known)}"


def _section(path: KeyPath) -> str:
    names = [part for part in path if isinstance(part, str)]
    quoted = (name if re.fullmatch(r"[\w-]+", name) else f'"{name}"' for name in names)
    return f"[{'.'.join(quoted)}]"
