"""Builds task rows and claims for tests that use no database."""

from queued.domain.batch import LaneClaim
from queued.domain.execution import TaskRow


def task_row(task_id, **columns):
    values = dict.fromkeys(TaskRow._fields)
    values |= {"id": task_id, "model": "echo", "run_category": "default", "status": "Pending"}
    return TaskRow(**values | columns)


def lane_claim(category, *task_ids):
    rows = [task_row(task_id, run_category=category) for task_id in task_ids]
    return LaneClaim((category, 0), rows, cycle=1, claimed_at=0.0, inherited=[])
