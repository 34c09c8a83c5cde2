"""Reads and writes a database's URL without SQLAlchemy, which is too slow for every command.

It only tells a file from a server. The store checks the URL when it opens the database.
"""

import os
import re
from pathlib import Path, PurePath
from urllib.parse import parse_qs, unquote

# What a URL would not take as part of a path.
_SPECIAL = re.compile(r"\?|%(?=[0-9A-Fa-f]{2})")
_OPTIONS = re.compile(r"\?(\w+=[^/?]*)?$")

_FILE_SCHEME = "sqlite"


def escape_path(path: PurePath | str) -> str:
    """Percent-encode only what must be, since a processor's lock is named after the URL."""
    return _SPECIAL.sub(lambda match: f"%{ord(match[0]):02X}", str(path))


def split_options(rest: str) -> tuple[str, str]:
    """Split a file's path from the options after it. Any other "?" is a part of the path."""
    found = _OPTIONS.search(rest)
    return (rest[: found.start()], found[1] or "") if found else (rest, "")


def file_url(path: Path) -> str:
    """Make the URL of a queue that is kept in this file."""
    return f"{_FILE_SCHEME}:///{escape_path(path)}"


def anchor_url(url: str, folder: Path) -> str:
    """Make the path of a file absolute, so that it means the same in every process."""
    scheme, rest, is_file = _split(url.strip())
    if is_file and rest.startswith("/") and rest[1:] and not rest.startswith(("//", "/:memory:")):
        path = rest[1:]
        if path.startswith("~") and "/" in path:
            home, _, path = path.partition("/")
            folder /= os.path.expanduser(home)
        return f"{scheme}:///{Path(escape_path(folder), path)}"
    return url.strip()


def resolve_url(url: str) -> str:
    """Replace the symbolic links in the path of a file with what they lead to now."""
    file = database_file(url)
    if file is None:
        return url
    options = split_options(url)[1]
    return file_url(Path(os.path.realpath(file))) + (f"?{options}" if options else "")


def database_file(url: str) -> str | None:
    """Return the absolute path in the URL of a file, or None for any other URL."""
    _, rest, is_file = _split(url)
    return unquote(split_options(rest[1:])[0]) if is_file and rest.startswith("//") else None


def database_identity(url: str) -> tuple[object, ...]:
    """Identify a database in the same way for every spelling, user and password.

    A processor's lock file is named after the result, so it must not change between releases.
    """
    _, rest, is_file = _split(url)
    if is_file:
        return (os.path.realpath(split_options(rest[1:])[0]),)
    rest, _, query = rest.partition("?")
    address, _, name = rest.rpartition("@")[2].partition("/")
    options = parse_qs(query)
    return address.lower().removesuffix(":5432"), name, options.get("host"), options.get("port")


def _split(url: str) -> tuple[str, str, bool]:
    scheme, _, rest = url.partition("://")
    return scheme, rest, scheme.startswith(_FILE_SCHEME)
