"""Finds and reads the configuration file."""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from queued.config.errors import explain, explain_syntax, locate
from queued.config.settings import Config
from queued.config.urls import anchor_url, database_file
from queued.errors import ConfigError

_DEFAULT_FILES = ("queued.toml", "config.toml")
_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")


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
        text = saved.decode(json.detect_encoding(saved))
        return tomllib.loads(text)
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
        raise ConfigError(f"{file} is not valid TOML: {explain_syntax(error, text)}") from None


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
                f"{locate(path)} needs the environment variable {name}; "
                f"set it, or write ${{{name}:-default}}"
            )
        return os.environ[name]

    if isinstance(value, dict):
        return {key: _expand(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, (*path, index)) for index, item in enumerate(value)]
    return _VARIABLE.sub(substitute, value) if isinstance(value, str) else value
