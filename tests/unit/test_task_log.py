"""What is kept of a long log."""

import random
from math import inf

import pytest

from queued.domain.task_log import HEAD_BYTES, TAIL_BYTES, LogWindow, shortened


def text_of(entries):
    return b"".join(entry.data + b"\n" for entry in entries)


@pytest.mark.parametrize("seed", range(20))
def test_the_first_and_the_last_lines_are_kept_however_they_are_written(seed):
    chance, window = random.Random(seed), LogWindow()
    count = chance.choice([3, 500, 20_000])
    whole = b"".join(b"%d%s\n" % (n, b"." * chance.randint(16, 60)) for n in range(count))
    at = 0
    while at < len(whole):
        size = chance.choice([1, 50, 5000, 300_000])
        window.add(0, "stdout", shortened(whole[at : at + size]))
        at += size
        assert window.size < 3 * (HEAD_BYTES + TAIL_BYTES)

    head, has_gap, tail = window.take(inf)

    first, last = text_of(head), text_of(tail)
    assert has_gap == (count == 20_000)
    if has_gap:
        assert first.startswith(whole[:HEAD_BYTES]) and last.endswith(whole[-TAIL_BYTES:])
        assert len(first + last) < HEAD_BYTES + TAIL_BYTES + 8192
    else:
        assert first + last == whole


def test_a_line_without_an_end_waits_a_moment_for_its_rest():
    window = LogWindow()
    window.add(10, "stdout", b"caf\xc3")
    assert window.take(10).head == []
    window.add(11, "stdout", b"\xa9")
    assert [each.data.decode() for each in window.take(10.5).head] == ["café"]
