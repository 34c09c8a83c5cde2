"""Explains what is wrong with a configuration, where, and what to write instead.

No line of the file is ever quoted: it may hold a password.
"""

import re
from tomllib import TOMLDecodeError

from pydantic_core import ErrorDetails

from queued.config.fields import Section, UnknownKey
from queued.config.settings import (
    CategorySettings,
    Config,
    ProcessorSettings,
    ServiceSettings,
    TaskSettings,
)
from queued.errors import suggest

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
# A pattern of the line that TOML refused, and the remedy.
_SYNTAX_HINTS = {
    "[\u201c\u201d\u2018\u2019]": "replace its curly quotes with straight ones",
    "[\xa0\u200b\ufeff]": "it has an invisible character, such as a no-break space; retype it",
    "\r": "save it with LF or CRLF line ends",
    r'"[^"]*\\': "put text with a backslash in 'single quotes'",
    r"^\s*\[[^\"']*[:* ]": 'put the name in quotes, as in [categories."order:*"]',
    "^```": "remove the ``` lines",
    r"^\s*(;|//)": "a comment starts with #",
    r"^\s*\w+\s*:": "write key = value",
    r"=\s*(True|False|TRUE|FALSE|yes|no|on|off)\b": "write true or false",
    r"=\s*(?!(true|false|[-+\d._]+)\s*(#|$))[^\s\"'\[{]": 'put text in "quotes", as in "10m"',
}


def explain_syntax(error: TOMLDecodeError, text: str) -> str:
    number = re.search(r"at line (\d+)", str(error))
    line = text.replace("\r\n", "\n").split("\n")[int(number[1]) - 1 if number else -1]
    if "overwrite" in str(error) or "twice" in str(error):
        return f"{error}; that key or section is given twice, so keep one"
    remedy = next(
        (remedy for pattern, remedy in _SYNTAX_HINTS.items() if re.search(pattern, line)), None
    )
    return f"{error}; {remedy}" if remedy else str(error)


def explain(problem: ErrorDetails) -> str:
    path = problem["loc"]
    cause = problem.get("ctx", {}).get("error")
    is_entry = len(path) == 2 and path[0] in _NAMED_SECTIONS
    if isinstance(cause, UnknownKey):
        where = f" in {_section(path)}" if path else ""
        return f'unknown key "{cause.key}"{where}{_remedy(cause, path, is_entry)}'
    if problem["type"] == "missing":
        return f"{locate(path)} is required"
    if is_entry and problem["type"] == "model_type":
        return f'{locate(path)}: each entry is a section of its own, as in [{path[0]}."NAME"]'
    message = str(cause) if cause else problem["msg"].replace("Input should", "it should")
    message = _EXPECTED.get(problem["type"], message)
    if not path:
        return message
    return f"{_section(path) if is_entry else locate(path)}: {message}"


def locate(path: KeyPath) -> str:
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
