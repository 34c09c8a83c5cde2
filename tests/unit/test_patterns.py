import random
from itertools import product

import pytest

from queued.parsing.patterns import best_match, matches, open_spans, span

# With the last character before the surrogates, the first after them, and the last of all.
LETTERS = "a:\ud7ff\ue000\U0010ffff"
NAMES = ["".join(name) for length in (1, 2, 3) for name in product(LETTERS, repeat=length)]
PATTERNS = ["*", *NAMES, *(f"{name}*" for name in NAMES)]


@pytest.mark.parametrize(
    ("category", "pattern"),
    [("order:7", "order:7"), ("order:71", "order:7*"), ("order:8", "order:*"), ("mail", None)],
)
def test_an_exact_name_wins_and_then_the_longest_prefix(category, pattern):
    assert best_match(["order:*", "order:7*", "order:7", "o*"], category) == pattern


def test_only_a_trailing_star_is_a_wildcard():
    assert matches("a*b", "a*b")
    assert not matches("a*b", "axb")


def test_a_span_holds_exactly_the_names_that_match_in_byte_order():
    for pattern in PATTERNS:
        low, high = (edge.encode() for edge in span(pattern))

        inside = [name for name in NAMES if low <= name.encode() < high]

        assert inside == [name for name in NAMES if matches(pattern, name)], ascii(pattern)


@pytest.mark.parametrize("seed", range(20))
def test_the_open_spans_hold_exactly_the_names_that_are_not_paused(seed):
    paused = random.Random(seed).sample(PATTERNS, 12)

    def is_open(name):
        return not any(matches(pattern, name) for pattern in paused)

    spans = open_spans(paused, is_open)

    inside = [name for name in NAMES if any(low <= name < high for low, high in spans)]
    assert inside == list(filter(is_open, NAMES))
