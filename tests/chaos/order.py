"""Whether each category ran in order, judged by the contract and not by queued's own columns.

A task is only ever held to have been overtaken if it was certainly committed before the other was
claimed. Producers race each other, so a lower id alone does not show that.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from itertools import pairwise

from tests.chaos.evidence import CLEANUP, RUN
from tests.chaos.workload import waits_for_retries

_JOINS, _LEAVES, _STARTS = range(3)


def order_kept(timeline):
    # A batch that is lost with its processor repeats, so there are two orders to keep: that of
    # all starts, and that of the starts whose outcome was stored.
    for counts in (lambda start: True, lambda start: start.error_type != "Interrupted"):
        by_category = defaultdict(list)
        for task in timeline.tasks.values():
            if task.row.run_category != "wide":
                by_category[task.row.run_category] += _events(task, counts)
        for events in by_category.values():
            yield from _overtakings(events)
    yield from _starts_before_a_retry(timeline)


def _starts_before_a_retry(timeline):
    """Under `wait`, the start that follows a stored failure in its category is the retry."""
    by_category = defaultdict(list)
    for start in timeline.starts:
        if waits_for_retries(start.task.row.run_category):
            by_category[start.task.row.run_category].append(start)
    for starts in by_category.values():
        for failed, following in pairwise(starts):
            if following.task is not failed.task and _was_retried(failed):
                yield f"{following.task} started before the retry of {failed.task}"


def _was_retried(start):
    # An interruption is no failure, and a refused outcome is known only after its whole batch.
    if start.step == CLEANUP or start.error_type in (None, "Interrupted", "DatabaseError"):
        return False
    # A suspension gives its trial back, so only the last start of a trial is the one that failed.
    later = [each for each in start.task.steps(start.step) if each.first > start.first]
    return bool(later) and later[0].trial > start.trial


def _events(task, counts):
    starts = list(filter(counts, task.steps(RUN)))
    events = [(start.first, _STARTS, task) for start in starts]
    if starts and (joins := _joins_line(task)) is not None:
        if task.row.run_category.startswith("held:"):
            done = [start for start in starts if start.ending == "return"]
            leaves = next((s for s in done if s.error_type in (None, "Interrupted")), starts[-1])
        elif any(s.error_type != "Interrupted" and s.trial < starts[0].trial for s in task.history):
            return events  # It failed unseen, and may be overtaken while it waits to retry.
        else:
            leaves = starts[0]
        events += [(joins, _JOINS, task), (leaves.first, _LEAVES, task)]
    return events


def _overtakings(events):
    line = []
    for _, event, task in sorted(events, key=lambda event: event[:2]):
        place = bisect_left(line, _rank(task), key=lambda waiting: waiting[0])
        if event == _JOINS:
            insort(line, (_rank(task), task))
        elif event == _LEAVES:
            line[place : place + 1] = [e for e in line[place : place + 1] if e[1] is not task]
        elif ahead := next((t for _, t in line[:place] if _was_there_for(t, task)), None):
            yield f"{task} overtook {ahead}"


def _rank(task):
    """Highest priority, then lowest id; a child at its parent's place, depth first."""
    top, depth = task, 0
    while _shares_category(top):
        top, depth = top.parent, depth + 1
    return -task.row.priority, top.row.id, -depth, task.row.id


def _shares_category(task):
    return task.parent is not None and task.parent.row.run_category == task.row.run_category


def _joins_line(task):
    """A position in the journal before which it cannot have been committed."""
    if task.parent is None:
        return task.call and task.call.began
    return next((start.last for start in reversed(task.parent.steps(RUN))), None)


def _was_there_for(ahead, task):
    if ahead.parent is not None:
        # A parent's lane is not free until its children are stored.
        return _shares_category(ahead) or ahead.parent is task.parent
    return ahead.call is task.call or ahead.call.returned < (_joins_line(task) or 0)
