"""Finding and reading the configuration file."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from queued.config.section import UnknownKey
from queued.config.settings import Config
from queued.model.errors import ConfigError

_DEFAULT_FILES = ("queued.toml", "config.toml")
_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")


def load_config(
    path: str | os.PathLike[str] | None = None, database_url: str | None = None
) -> Config:
    """The arguments win over QUEUED_CONFIG and QUEUED_DATABASE_URL, and those over the file."""
    named = path or os.environ.get("QUEUED_CONFIG")
    file = Path(named) if named else next(filter(Path.is_file, map(Path, _DEFAULT_FILES)), None)
    given = _read(file) if file else {}
    override = database_url or os.environ.get("QUEUED_DATABASE_URL")
    if override:
        given.pop("database_url", None)
    try:
        given = _expand(given, ())
        folder = file.absolute().parent if file else Path.cwd()
        if override:
            given["database_url"] = anchor_url(override, Path.cwd())
        elif isinstance(given.get("database_url"), str):
            given["database_url"] = anchor_url(given["database_url"], folder)
        config = Config.model_validate(given)
    except ValidationError as error:
        problems = [f"{file}: {_explain(problem)}" for problem in error.errors()]
        raise ConfigError("\n".join(problems)) from None
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    config._file, config._folder = file and file.absolute(), folder
    return config


def anchor_url(url: str, folder: Path) -> str:
    """Make a relative SQLite path absolute, so that it means the same in every process."""
    scheme, separator, path = url.strip().partition(":///")
    if scheme.startswith("sqlite") and path and not path.startswith(("/", ":memory:")):
        return f"{scheme}{separator}{folder}/{path}"
    return url.strip()


def _read(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(
            f"cannot read the configuration file {file}: {error.strerror}; check --config"
        ) from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text; save it with that encoding") from None
    except tomllib.TOMLDecodeError as error:
        backslash = "Unescaped" in str(error) or "hex value" in str(error)
        remedy = "; put text with a backslash in 'single quotes'" if backslash else ""
        raise ConfigError(f"{file} is not valid TOML: {error}{remedy}") from None


def _expand(value: Any, path: tuple[str | int, ...]) -> Any:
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


def _explain(problem: ErrorDetails) -> str:
    path, cause = problem["loc"], problem.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKey):
        where = f" in {_section(path)}" if path else ""
        return f'unknown key "{cause.key}"{where}{cause.remedy}'
    if problem["type"] == "missing":
        return f"{_locate(path)} is required"
    message = str(cause) if cause else problem["msg"].replace("Input should", "it should")
    if problem["type"] in ("model_type", "dict_type"):
        message = "it should be a table"
    elif problem["type"].startswith("byte_size"):
        message = 'it should be a size such as "512MB"'
    if not path:
        return message
    return f"{_section(path) if cause and _is_section(path) else _locate(path)}: {message}"


def _is_section(path: tuple[str | int, ...]) -> bool:
    return len(path) == 2 and path[0] in ("categories", "services")


def _section(path: tuple[str | int, ...]) -> str:
    names = [part for part in path if isinstance(part, str)]
    quoted = (name if re.fullmatch(r"[\w-]+", name) else f'"{name}"' for name in names)
    return f"[{'.'.join(quoted)}]"


def _locate(path: tuple[str | int, ...]) -> str:
    *section, key = (part for part in path if isinstance(part, str) and part != "[key]")
    return f"{key} in {_section(tuple(section))}" if section else key
