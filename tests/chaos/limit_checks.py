"""Checks that no limit was exceeded, and that none withheld a start."""

import heapq
from collections import defaultdict
from math import inf

from tests.chaos.workload import FAMILY_RUNNING, METERED_PERIOD, METERED_STARTS, QUOTA_CATEGORIES


def limits_kept(timeline):
    yield from _too_many_at_once(timeline)
    yield from _too_many_starts(timeline)


def limits_admit_all(timeline):
    """A limit's room goes only to trials. What else it counts, it denies to a later task."""
    rows = timeline.evidence.rows.values()
    trials = sum(row.number_of_trials for row in rows if row.run_category in QUOTA_CATEGORIES)
    if (counted := timeline.evidence.quota_used) > trials:
        yield f"a rate limit counts {counted} starts, and its tasks had {trials} trials"


def _too_many_at_once(timeline):
    running = defaultdict(list)
    for start in timeline.starts:
        family = start.task.row.run_category.partition(":")[0]
        if family.startswith("tenant"):
            ends = running[family]
            while ends and ends[0] < start.first:
                heapq.heappop(ends)
            if len(ends) >= FAMILY_RUNNING:
                yield f"{start.task} started while {len(ends)} of its family ran"
            heapq.heappush(ends, start.last)


def _too_many_starts(timeline):
    """No stretch of time has more starts than the rate gives it, and two periods' worth.

    The limit counts claims. A frozen worker can carry one claim's starts into a later period.
    """
    spacing = METERED_PERIOD / METERED_STARTS
    for category, instants in timeline.metered.items():
        most_behind = -inf
        for number, instant in enumerate(sorted(instants)):
            behind = instant - number * spacing
            most_behind = max(most_behind, behind)
            if most_behind - behind > 2 * METERED_PERIOD:
                yield f"start {number + 1} in {category} came sooner than its rate allows"
                break
