"""Checks a run's evidence against the promises. It imports nothing from queued."""

import heapq
from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import pairwise

from tests.chaos.evidence import CLEANUP, COMPLETED, RUN
from tests.chaos.limit_checks import limits_admit_all, limits_kept
from tests.chaos.order import order_kept
from tests.chaos.process_checks import checkpoints_kept, signals_received
from tests.chaos.tenant_checks import last_payloads_ran, ticks_fired_once
from tests.chaos.workflow_checks import (
    calls_made_once,
    chunks_exact,
    chunks_in_order,
    undos_reversed,
)
from tests.chaos.workload import PROCESS_MODELS, SEATS, SLOTS

_CLEANUP_STARTS = 3


def nothing_lost(timeline):
    for task_id in timeline.vanished:
        yield f"task {task_id} ran, and has no row"
    for name, call in timeline.calls.items():
        names = [plan["payload"]["name"] for plan in call.plans]
        stored = [task.row.id for name in names for task in timeline.named.get(name, ())]
        if call.ids is not None and stored != call.ids:
            yield f"add {name} returned {call.ids}, and the table has {stored}"
        if call.ids is None and len(stored) not in (0, len(names)):
            yield f"add {name} failed, and stored {len(stored)} of {len(names)} tasks"


def nothing_stuck(timeline):
    for task in timeline.tasks.values():
        row = task.row
        if row.status in ("Pending", "Processing") or row.run_at is not None:
            yield f"{task} is not final"
        elif row.status != "Complete" and not row.error_type:
            yield f"{task} has no reason stored"
        elif row.status == "Cancelled" and not _has_failed_ancestor(task):
            yield f"{task} had no cause to be cancelled"
        elif row.status == "Error" and not _had_cause_to_fail(row):
            yield f"{task} gave up after {row.number_of_trials} of {row.max_executions} trials"


def no_overlap(timeline):
    running = defaultdict(list)
    for start in timeline.starts:
        category = start.task.row.run_category
        others = running[category]
        while others and others[0][0] < start.first:
            heapq.heappop(others)
        if len(others) >= _seats(category):
            yield f"{start.task} started while {others[0][1].task} ran"
        heapq.heappush(others, (start.last, start))


def every_start_counts(timeline):
    for task in timeline.tasks.values():
        row = task.row
        # The first go of child_tasks_completed belongs to the trial that added the children.
        hooks = [start.trial for start in task.steps(COMPLETED)]
        runs = [start.trial for start in task.steps(RUN)]
        trials = runs + hooks[1:]
        if any(a >= b for each in (runs, hooks) for a, b in pairwise(each)):
            yield f"{task} started as trials {runs + hooks}"
        if max([len(trials), *trials]) > row.number_of_trials:
            yield f"{task} started as trials {trials}, and counts {row.number_of_trials}"
        if 0 < row.max_executions < max(len(trials), row.number_of_trials):
            yield f"{task} had more than its {row.max_executions} trials"


def late_writes_refused(timeline):
    """Each trial has one stored outcome, and a success is that of the last start."""
    for task in timeline.tasks.values():
        row, runs = task.row, task.steps(RUN)
        recorded = [failure.trial for failure in task.history if failure.step == RUN]
        if row.model in PROCESS_MODELS:  # `checkpoints_kept` sees to its result.
            recorded += [row.number_of_trials] * bool(row.executed)
        elif row.executed:
            last = runs[-1] if runs else None
            if not last or last.ending != "return" or row.result != str(last.trial):
                yield f"{task} has the result {row.result}, which is not that of its last start"
            recorded += [last.trial] if last else []
        elif row.status == "Complete":
            yield f"{task} is not executed"
        trials = max(recorded, default=0) if row.model == "parent" else row.number_of_trials
        if recorded != list(range(1, trials + 1)) and row.status != "Processing":
            yield f"{task} had {trials} trials, and outcomes for {recorded}"


def repeats_allowed(timeline):
    """A success is lost only as its worker's last task, or in its lane's last batch."""
    evidence, by_worker = timeline.evidence, defaultdict(list)
    for start in timeline.starts:
        if start.step != CLEANUP:
            by_worker[start.processor, start.worker].append(start)
    for (processor, worker), starts in by_worker.items():
        for lost in filter(is_repeated, starts):
            if lost.is_shared:
                yield from _shared_repeat(lost, starts)
                continue
            after = starts[bisect_right(starts, lost.first, key=lambda start: start.first) :]
            category, allowed = lost.task.row.run_category, 1
            if processor in evidence.lost_outcomes:
                after = [start for start in after if start.task.row.run_category == category]
                allowed = evidence.options.batch_size * _seats(category)
            kept = [start for start in after if start.error_type is None]
            if len(after) >= allowed:
                yield f"{lost.task} repeated, though worker {worker} went on for {len(after)} more"
            elif kept and _seats(category) == 1:
                yield f"{lost.task} repeated, though the later {kept[0].task} was stored"


def _shared_repeat(lost, starts):
    """A shared task's success is lost only to a timeout or a kill, and its category waits."""
    category = lost.task.row.run_category
    again = next(start for start in lost.task.starts if start.first > lost.first)
    between = (start for start in starts if lost.first < start.first < again.first)
    later = [start for start in between if start.task.row.run_category == category]
    if lost.error_type not in ("Interrupted", "Timeout"):
        yield f"{lost.task} repeated, though nothing had stopped it"
    elif lost.error_type == "Interrupted" and _seats(category) == 1 and later:
        yield f"{lost.task} repeated, though its worker went on to {later[0].task}"


def is_repeated(start):
    """Whether it succeeded and ran again. A transactional success counts only once committed."""
    again = start is not start.task.steps(start.step)[-1]
    return again and start.ending == "return" and start.task.row.model != "ledger"


def ledger_exact(timeline):
    expected = Counter(
        (task.row.id, task.row.number_of_trials)
        for task in timeline.tasks.values()
        if task.row.model == "ledger" and task.row.status == "Complete"
    )
    found = Counter(timeline.evidence.ledger)
    for task_id, trial in found - expected:
        yield f"the ledger has an entry too many from trial {trial} of task {task_id}"
    for task_id, trial in expected - found:
        yield f"the ledger lacks the entry from trial {trial} of task {task_id}"


def trees_whole(timeline):
    for task in timeline.tasks.values():
        if task.row.model != "parent":
            continue
        planned = [child["payload"]["name"] for child in task.plan["children"]]
        stored = [child.plan["name"] for child in task.children]
        if stored != (planned if task.row.executed else []):
            yield f"{task} has the children {stored}"
        hooks, cleanups = task.steps(COMPLETED), task.steps(CLEANUP)
        if task.row.status == "Complete" and not (hooks and hooks[-1].ending == "return"):
            yield f"{task} did not finish child_tasks_completed"
        if hooks and any(_last_work(child) > hooks[0].first for child in task.children):
            yield f"{task} ran child_tasks_completed before its children were done"
        failures = sum(failure.step == CLEANUP for failure in task.history)
        finished = any(start.ending for start in cleanups) or failures == _CLEANUP_STARTS
        if task.starts and not finished:
            yield f"{task} was not cleaned up"
        if len(cleanups) > min(failures + 1, _CLEANUP_STARTS):
            yield f"{task} was cleaned up {len(cleanups)} times"
        if cleanups and _last_work(task) > cleanups[0].first:
            yield f"{task} ran after its cleanup"


def leftovers_refused(timeline):
    for task_id, kind, answer in timeline.strays:
        if answer != "refused":
            yield f"a {kind} of task {task_id} was allowed to write to a task"


def refusals_contained(timeline):
    """Only a trial whose own outcome cannot be stored fails for that."""
    for task in timeline.tasks.values():
        # An outage also gives a transactional task this error.
        for failure in task.history if task.row.model != "ledger" else ():
            is_own = failure.step == RUN and failure.trial <= task.plan.get("unstorable", 0)
            if failure.error_type == "DatabaseError" and not is_own:
                yield f"{task} failed trial {failure.trial} for another task's outcome"


def slots_kept(timeline):
    """An ordinary worker runs one task at a time, and a shared one no more than its slots."""
    running = defaultdict(list)
    for start in timeline.starts:
        ends = running[start.processor, start.worker]
        ends[:] = [last for last in ends if last > start.first]
        ends.append(start.last)
        if len(ends) > (SLOTS if start.is_shared else 1):
            yield f"{start.task} was one of {len(ends)} at once in worker {start.worker}"
        if start.is_shared and start.task.row.model == "ledger":
            yield f"{start.task} is transactional, and ran in a shared worker"


def crashes_contained(timeline):
    """The end of a shared worker costs a task one trial at most, because it leaves them."""
    for task in timeline.tasks.values():
        crashes = [failure.trial for failure in task.history if failure.is_shared_crash]
        later = [start for start in task.starts if crashes and start.trial > crashes[0]]
        if len(crashes) > 1 or any(start.is_shared for start in later):
            yield f"{task} was still shared after the crash in its trial {crashes[0]}"
        if any(start.is_shared and start.error_type == "WorkerDied" for start in task.starts):
            yield f"{task} was blamed for the death of a shared worker"


def events_arrived(timeline):
    """Each task's last event is its only final one, and has its status."""
    evidence, by_task = timeline.evidence, defaultdict(list)
    if evidence.delivered is None:
        return
    for event in evidence.delivered:
        by_task[event["id"]].append((event["status"], event["final"]))
    for row in [*evidence.rows.values(), *evidence.side_rows]:
        events = by_task[row.id]
        if events != [("Error", False)] * (len(events) - 1) + [(row.status, True)]:
            yield f"task {row.id} ({row.model}, {row.status}) has the events {events}"


def producers_undisturbed(timeline):
    """On SQLite no fault takes the database away, so no add may fail."""
    if timeline.evidence.options.database == "sqlite":
        yield from (f"add {name}: {c.error}" for name, c in timeline.calls.items() if c.error)


def processes_sound(timeline):
    yield from timeline.evidence.process_errors
    yield from (f"grew: {level}" for level in timeline.evidence.levels if level.grew)


CHECKS = [
    nothing_lost,
    nothing_stuck,
    no_overlap,
    order_kept,
    limits_kept,
    limits_admit_all,
    every_start_counts,
    late_writes_refused,
    repeats_allowed,
    ledger_exact,
    trees_whole,
    last_payloads_ran,
    ticks_fired_once,
    leftovers_refused,
    refusals_contained,
    slots_kept,
    crashes_contained,
    checkpoints_kept,
    signals_received,
    calls_made_once,
    undos_reversed,
    chunks_in_order,
    chunks_exact,
    events_arrived,
    producers_undisturbed,
    processes_sound,
]


def violations(timeline):
    """The findings of each check that has any, by its name."""
    found = {check.__name__: list(check(timeline)) for check in CHECKS}
    return {name: findings for name, findings in found.items() if findings}


def _seats(category):
    return SEATS if category == "wide" else 1


def _had_cause_to_fail(row):
    return row.error_type == "ChildFailed" or row.number_of_trials == row.max_executions


def _has_failed_ancestor(task):
    while task := task.parent:
        if task.row.status == "Error":
            return True
    return False


def _last_work(task):
    return max((start.last for start in task.starts if start.step != CLEANUP), default=-1)
