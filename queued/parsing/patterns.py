"""Matches names against patterns. A pattern is a name, or a prefix with a trailing `*`.

Stars that end the name or the prefix itself are doubled: `a**` is the name `a*`.
"""

from collections.abc import Callable, Collection, Iterable
from itertools import pairwise

# From `low` up to but not including `high`, in code point order (which is UTF-8's byte order).
Span = tuple[str, str]

END = chr(0x10FFFF) * 256


def is_prefix(pattern: str) -> bool:
    return _final_stars(pattern) % 2 == 1


def stem(pattern: str) -> str:
    """Return the name or the prefix that a pattern stands for."""
    return pattern[: len(pattern) - (_final_stars(pattern) + 1) // 2]


def exactly(name: str) -> str:
    """Return the pattern that matches this name alone."""
    return name + "*" * _final_stars(name)


def matches(pattern: str, category: str) -> bool:
    if not pattern.endswith("*"):
        return category == pattern
    return category.startswith(stem(pattern)) if is_prefix(pattern) else category == stem(pattern)


def covers(pattern: str, other: str) -> bool:
    """Tell whether a pattern matches every name that another does."""
    return matches(pattern, stem(other)) if is_prefix(pattern) else pattern == other


def best_match(patterns: Iterable[str], category: str) -> str | None:
    """Return the pattern that applies: an exact name, else the longest prefix."""
    found = [pattern for pattern in patterns if matches(pattern, category)]
    return max(found, key=lambda each: (not is_prefix(each), len(stem(each))), default=None)


def entry_for(names: Collection[str], name: str) -> str | None:
    """Return the name itself if it is among these, else the longest prefix of it that is."""
    return name if name in names else best_match(filter(is_prefix, names), name)


def span(pattern: str) -> Span:
    """Return the names that match, as a range of an index."""
    name = stem(pattern)
    return name, _past(name) if is_prefix(pattern) else after(name)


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


def _final_stars(text: str) -> int:
    return len(text) - len(text.rstrip("*"))


def _past(prefix: str) -> str:
    """Return the first name that sorts after all those with the prefix."""
    start = prefix.rstrip(END[0])
    if not start:
        return END
    last = ord(start[-1]) + 1
    return start[:-1] + chr(0xE000 if last == 0xD800 else last)
