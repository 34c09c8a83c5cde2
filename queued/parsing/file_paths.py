"""Puts a file's path into a database's URL, and finds its end there."""

import re
from pathlib import PurePath

# What a URL would not take as part of a path.
_SPECIAL = re.compile(r"\?|%(?=[0-9A-Fa-f]{2})")
_OPTIONS = re.compile(r"\?(\w+=[^/?]*)?$")


def escape_path(path: PurePath | str) -> str:
    """Percent-encode only what must be, since a processor's lock is named after the URL."""
    return _SPECIAL.sub(lambda match: f"%{ord(match[0]):02X}", str(path))


def split_options(rest: str) -> tuple[str, str]:
    """Split a file's path from the options after it. Any other "?" is a part of the path."""
    found = _OPTIONS.search(rest)
    return (rest[: found.start()], found[1] or "") if found else (rest, "")
