"""Debounced adds and stored schedules, which go on beside a run's other tasks.

An add replaces a payload and a tick repeats one, so these tasks have checks of their own.
"""

import itertools
import threading
import time
from random import Random

from queued import QueuedError
from tests.chaos import journal
from tests.support.mysql import as_administrator, is_mysql

_SCHEDULES = 4
_FEWEST_KEYS = 12
# A schedule has its category's name, and its task is inserted before `next_at` moves on.
_NOTE_TICK = (
    "INSERT INTO ticks SELECT name, next_at, CASE WHEN NEW.created < next_at THEN 1 ELSE 0 END"
    " FROM queue_stored_schedules WHERE name = NEW.run_category"
)


class Debouncer(threading.Thread):
    """Adds a few versions of one key after another, at about the pace at which they start."""

    def __init__(self, queue, name, seed):
        super().__init__(name=name)
        self._queue, self._random = queue, Random(f"{seed} {name} debouncing")
        self._is_done = False

    def finish(self):
        self._is_done = True
        self.join()

    def run(self):
        for number in itertools.count():
            if self._is_done and number >= _FEWEST_KEYS:
                return
            for version in range(4):
                self._add(f"{self.name}:{number}", version)
                time.sleep(self._random.uniform(0, 0.1))

    def _add(self, key, version):
        options = {"unique_key": key, "run_category": f"debounced:{key}", "max_executions": 0}
        options |= {"debounce": self._random.choice([0, 0.03]), "debounce_max": 0.06}
        try:
            task_id = self._queue.add("debounced", {"key": key, "version": version}, **options)
        except QueuedError:
            journal.write("debounce", "refused", key, version, None)
        else:
            journal.write("debounce", "added", key, version, task_id)


def start_schedules(project):
    """Store schedules for every second, and have the database note the tick of each task."""
    project.sql("CREATE TABLE ticks (name TEXT, tick TEXT, is_early INTEGER)")
    trigger = "CREATE TRIGGER note_tick AFTER INSERT ON queue FOR EACH ROW"
    if project.database_url.startswith("sqlite"):
        project.sql(f"{trigger} WHEN NEW.model = 'tick' BEGIN {_NOTE_TICK}; END")
    elif is_mysql(project.database_url):
        body = f"IF NEW.model = 'tick' THEN {_NOTE_TICK}; END IF"
        as_administrator(project.database_url, f"{trigger} {body}")
    else:
        project.sql(
            "CREATE FUNCTION note_tick() RETURNS trigger LANGUAGE plpgsql"
            f" AS $$ BEGIN {_NOTE_TICK}; RETURN NULL; END $$"
        )
        project.sql(f"{trigger} WHEN (NEW.model = 'tick') EXECUTE FUNCTION note_tick()")
    with project.queue as queue:
        for name in (f"tick:{number}" for number in range(_SCHEDULES)):
            queue.schedule(name, "* * * * * *", "tick", run_category=name)


def stop_schedules(project):
    """Remove the schedules, and return the tick of each task that they have added."""
    with project.queue as queue:
        for each in queue.schedules():
            queue.unschedule(each.name)
    return project.sql("SELECT name, tick, is_early FROM ticks")
