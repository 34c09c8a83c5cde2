"""Reads SQLite's URLs in one way, whichever version of SQLAlchemy is installed."""

from urllib.parse import unquote

from sqlalchemy import URL, make_url

from queued.parsing.file_paths import split_options


def read_url(text: str) -> URL:
    """Read a URL, whose path may hold any character."""
    scheme, slashes, rest = text.partition(":///")
    if not slashes:
        return make_url(text)
    path, options = split_options(rest)
    return make_url(f"{scheme}:///?{options}").set(database=unquote(path))
