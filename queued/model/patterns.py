"""Matches categories against patterns. A pattern is a name, or a prefix with a trailing `*`."""

from collections.abc import Callable, Iterable
from itertools import pairwise

# From `low` up to but not including `high`, in code point order (which is UTF-8's byte order).
Span = tuple[str, str]

END = chr(0x10FFFF) * 256


def is_prefix(pattern: str) -> bool:
    return pattern.endswith("*")


def matches(pattern: str, category: str) -> bool:
    return category.startswith(pattern[:-1]) if is_prefix(pattern) else category == pattern


def best_match(patterns: Iterable[str], category: str) -> str | None:
    """Return the pattern that applies: an exact name, else the longest prefix."""
    found = [pattern for pattern in patterns if matches(pattern, category)]
    return max(found, key=lambda pattern: (not is_prefix(pattern), len(pattern)), default=None)


def span(pattern: str) -> Span:
    """Return the names that match, as a range of an index."""
    if is_prefix(pattern):
        return pattern[:-1], _past(pattern[:-1])
    return pattern, after(pattern)


def family_prefix(category: str) -> str:
    """Return a name up to and including its first colon, or nothing if it has none."""
    return category[: category.find(":") + 1]


def after(category: str) -> str:
    """Return the first name that sorts after this one. Names hold no NUL."""
    return category + "\x01"


def open_spans(patterns: Iterable[str], is_open: Callable[[str], bool]) -> list[Span]:
    """Return the ranges of names that are open, given every pattern that `is_open` depends on."""
    edges = sorted({"", END, *(edge for pattern in patterns for edge in span(pattern))})
    spans: list[Span] = []
    for low, high in pairwise(edges):
        # No pattern begins or ends between two edges, so the first name stands for them all.
        if is_open(low):
            spans.append((spans.pop()[0] if spans and spans[-1][1] == low else low, high))
    return spans


def _past(prefix: str) -> str:
    """Return the first name that sorts after all those with the prefix."""
    stem = prefix.rstrip(END[0])
    if not stem:
        return END
    last = ord(stem[-1]) + 1
    return stem[:-1] + chr(0xE000 if last == 0xD800 else last)
