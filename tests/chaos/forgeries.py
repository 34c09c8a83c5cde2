"""Changes to a clean run's evidence, each with the check that must then find a violation."""

import dataclasses
from itertools import pairwise

from tests.chaos import checker
from tests.chaos.evidence import FailedStart
from tests.chaos.levels import Level
from tests.chaos.workload import FAMILY_RUNNING, SLOTS

FORGERIES = []


def caught_by(check):
    return lambda forge: FORGERIES.append((check, forge))


@caught_by(checker.nothing_lost)
def lose_a_task(evidence, timeline):
    del evidence.rows[_uneventful(timeline)[0].row.id]


@caught_by(checker.nothing_stuck)
def leave_a_task_processing(evidence, timeline):
    _change(evidence, _uneventful(timeline)[0], status="Processing")


@caught_by(checker.events_arrived)
def lose_an_event(evidence, timeline):
    task_id = _uneventful(timeline)[0].row.id
    evidence.delivered = [event for event in evidence.delivered if event["id"] != task_id]


@caught_by(checker.no_overlap)
def start_a_task_before_its_neighbour_ends(evidence, timeline):
    first, second = _neighbours(timeline)
    evidence.journal.insert(first.last, evidence.journal.pop(second.first))


@caught_by(checker.limits_kept)
def start_a_burst_beyond_the_rate(evidence, timeline):
    evidence.journal += [["metered", "metered:0", 0.0]] * 12


@caught_by(checker.limits_kept)
def run_too_many_of_a_family(evidence, timeline):
    tasks = _uneventful(timeline)[: FAMILY_RUNNING + 1]
    for task in tasks:
        _change(evidence, task, run_category=f"tenant9:{task.row.id}")
    _start_together(evidence, tasks)


@caught_by(checker.limits_admit_all)
def count_a_start_that_was_handed_back(evidence, timeline):
    evidence.quota_used += 1


@caught_by(checker.order_kept)
def swap_two_neighbours(evidence, timeline):
    journal, (first, second) = evidence.journal, _neighbours(timeline)
    for a, b in (first.first, second.first), (first.last, second.last):
        journal[a], journal[b] = journal[b], journal[a]


@caught_by(checker.order_kept)
def start_a_task_before_its_neighbours_retry(evidence, timeline):
    first, second = _neighbours(timeline)
    for start in first, second:
        _change(evidence, start.task, run_category="order:7")
    evidence.history.append(FailedStart(first.task.row.id, first.step, first.trial, "ValueError"))
    event, task_id, step, trial, *rest = evidence.journal[first.first]
    evidence.journal.append([event, task_id, step, trial + 1, *rest])


@caught_by(checker.every_start_counts)
def start_a_task_uncounted(evidence, timeline):
    start = _uneventful(timeline)[0].starts[0]
    evidence.journal.append(evidence.journal[start.first])


@caught_by(checker.late_writes_refused)
def store_the_result_of_another_trial(evidence, timeline):
    _change(evidence, _uneventful(timeline)[0], result="7")


@caught_by(checker.repeats_allowed)
def repeat_a_success_although_its_worker_went_on(evidence, timeline):
    first, _ = _neighbours(timeline)
    _start_again(evidence, first)


@caught_by(checker.repeats_allowed)
def repeat_a_shared_success_for_no_reason(evidence, timeline):
    _start_again(evidence, _uneventful(timeline, shared=True)[0].starts[0])


@caught_by(checker.slots_kept)
def overfill_a_shared_worker(evidence, timeline):
    _start_together(evidence, _uneventful(timeline, shared=True)[: SLOTS + 1])


@caught_by(checker.slots_kept)
def share_a_transactional_task(evidence, timeline):
    start = next(start for start in timeline.starts if start.task.row.model == "ledger")
    evidence.journal[start.first][-1] = True


@caught_by(checker.crashes_contained)
def blame_a_task_for_its_shared_worker(evidence, timeline):
    task = _uneventful(timeline, shared=True)[0]
    evidence.history.append(FailedStart(task.row.id, "run", 1, "WorkerDied"))


@caught_by(checker.crashes_contained)
def share_a_task_again_after_a_crash(evidence, timeline):
    task = _uneventful(timeline, shared=True)[0]
    evidence.history.append(FailedStart(task.row.id, "run", 1, "Interrupted", "its shared worker"))
    _start_again(evidence, task.starts[0])


@caught_by(checker.ledger_exact)
def book_an_entry_twice(evidence, timeline):
    evidence.ledger.append(evidence.ledger[0])


@caught_by(checker.ledger_exact)
def lose_an_entry(evidence, timeline):
    evidence.ledger.pop()


@caught_by(checker.trees_whole)
def double_a_child(evidence, timeline):
    child = next(task for task in timeline.tasks.values() if task.parent).row
    duplicate = max(evidence.rows) + 1
    evidence.rows[duplicate] = child._replace(id=duplicate)


@caught_by(checker.last_payloads_ran)
def lose_a_keys_last_payload(evidence, timeline):
    # A key whose every add met a fault has never run.
    key, task_id = next(
        (key, task_id)
        for key, events in timeline.debounced.items()
        for event, _, task_id in events
        if event == "ran"
    )
    evidence.journal.append(["debounce", "added", key, 99, task_id])


@caught_by(checker.last_payloads_ran)
def retry_a_replaced_payload(evidence, timeline):
    events = [("added", 1, -1), ("added", 2, -2), ("ran", 2, -2), ("ran", 1, -1)]
    evidence.journal += (["debounce", event, "forged", *rest] for event, *rest in events)


@caught_by(checker.ticks_fired_once)
def fire_a_tick_twice(evidence, timeline):
    evidence.ticks.append(evidence.ticks[0])


@caught_by(checker.ticks_fired_once)
def fire_a_tick_early(evidence, timeline):
    evidence.ticks.append(("tick:0", "tomorrow", 1))


@caught_by(checker.leftovers_refused)
def let_a_leftover_thread_write(evidence, timeline):
    evidence.journal.append(["stray", next(iter(timeline.tasks)), "thread", "accepted"])


@caught_by(checker.refusals_contained)
def fail_a_neighbour_of_a_refused_outcome(evidence, timeline):
    evidence.history.append(FailedStart(_uneventful(timeline)[0].row.id, "run", 1, "DatabaseError"))


@caught_by(checker.checkpoints_kept)
def call_a_recorded_checkpoint_again(evidence, timeline):
    evidence.journal.append(["process", _process(timeline), "first", "called", "again"])


@caught_by(checker.checkpoints_kept)
def change_the_outcome_of_a_wait(evidence, timeline):
    evidence.journal.append(["process", _process(timeline), "timed wait", "got", "another"])


@caught_by(checker.checkpoints_kept)
def store_a_result_that_the_steps_did_not_give(evidence, timeline):
    _change(evidence, timeline.named[_process(timeline)][0], result="[]")


@caught_by(checker.signals_received)
def lose_a_signal(evidence, timeline):
    name = _process(timeline)
    received = ["process", name, "wait", "got", name]
    evidence.journal[:] = [line for line in evidence.journal if line != received]


@caught_by(checker.signals_received)
def time_out_after_the_signal(evidence, timeline):
    name = _process(timeline)
    evidence.journal.insert(0, ["process", name, "signal", "sent", None])
    evidence.journal.append(["process", name, "timed wait", "got", "timed out"])


@caught_by(checker.producers_undisturbed)
def refuse_an_add(evidence, timeline):
    evidence.options = dataclasses.replace(evidence.options, database="sqlite")
    evidence.journal.append(["refused", next(iter(timeline.calls)), "database is locked"])


@caught_by(checker.processes_sound)
def leak_memory(evidence, timeline):
    evidence.levels.append(Level("processor", 70, 90, 20, 20))


@caught_by(checker.calls_made_once)
def add_a_called_child_twice(evidence, timeline):
    evidence.side_rows.append(next(row for row in evidence.side_rows if row.model == "saga.step"))


@caught_by(checker.undos_reversed)
def undo_a_step_out_of_turn(evidence, timeline):
    undo = next(row for row in evidence.side_rows if row.model == "saga.undo")
    evidence.journal.append(["saga", undo.parent_id, "undo", 2])


@caught_by(checker.chunks_in_order)
def end_a_chunk_after_the_next_has_begun(evidence, timeline):
    _, _, members = timeline.chunk_events[0]
    evidence.journal.append(["chunk", "an earlier one", "return", members])


@caught_by(checker.chunks_exact)
def write_a_chunks_entry_twice(evidence, timeline):
    evidence.bulk_ledger.append(evidence.bulk_ledger[0])


def _change(evidence, task, **columns):
    evidence.rows[task.row.id] = task.row._replace(**columns)


def _start_again(evidence, start):
    where = start.worker, start.processor, start.is_shared
    evidence.journal.append(["start", start.task.row.id, "run", 2, *where])


def _start_together(evidence, tasks):
    """Run a second trial of each task, all at once in one shared worker."""
    keys = [[task.row.id, "run", 2, 1] for task in tasks]
    evidence.journal += [["start", *key, 1, True] for key in keys]
    evidence.journal += [["return", *key] for key in keys]


def _process(timeline):
    """The name of a task with checkpoints."""
    return next(t.plan["name"] for t in timeline.tasks.values() if t.row.model == "process")


def _uneventful(timeline, *, shared=False):
    """Instant tasks in a line, which succeeded at their only start."""
    return [
        task
        for task in timeline.tasks.values()
        if (task.row.model, task.row.status, task.row.number_of_trials) == ("plain", "Complete", 1)
        and task.row.run_category.startswith("line:")
        and task.starts[0].is_shared == shared
        and task.plan.keys() == {"name"}
        and not (task.parent or task.row.priority)
    ]


def _neighbours(timeline):
    """The starts of two such tasks that were added together and ran in one worker."""
    tasks = _uneventful(timeline)
    return next(
        (a.starts[0], b.starts[0])
        for a, b in pairwise(tasks)
        if a.call is b.call and a.starts[0].worker == b.starts[0].worker
    )
