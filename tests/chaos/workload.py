"""The tasks of a run, drawn from its seed. Each has a unique name in its payload."""

from pathlib import Path

SEATS = 3
SLOTS = 4
PROCESS_MODELS = ("process", "process.thread", "process.async", "process.php")
PROCESS_STEPS = ("first", "second", "timed wait", "third", "wait", "last")
TIMED_OUT = "timed out"
FAMILY_RUNNING, METERED_STARTS, METERED_PERIOD = 2, 5, 0.1
LIMITS = {
    "families": {"running": FAMILY_RUNNING, "per": "family"},
    "metered": {"rate": f"{METERED_STARTS}/{METERED_PERIOD}s", "per": "category"},
    # It is never reached, and forgets no start during a run.
    "quota": {"rate": "100000000/24h"},
}
QUOTA_CATEGORIES = ("line:2", "wide", "held:0", "held:1", "held:2")
CATEGORIES = {
    "line:2": {"on_error": "continue", "limit": "quota"},
    "held:*": {"on_error": "hold", "limit": "quota"},
    "wide": {"concurrency": SEATS, "limit": "quota"},
    "tenant*": {"limit": "families"},
    "metered:*": {"limit": "metered"},
    # Their sync services run on threads, with their hooks. Transactional ones must not.
    "line:1*": {"shared": True},
}
_RESIDENT = {
    "command": ["php", str(Path(__file__).with_name("resident.php"))],
    "resident": True,
    "max_tasks": 20,
}
SERVICES = {
    "command": {"command": ["bash", str(Path(__file__).with_name("command.sh"))]},
    "resident": _RESIDENT,
    "process.php": _RESIDENT,
}


def waits_for_retries(category):
    return ":" in category and category != "line:2"


def mixed(random, name, lease):
    """The tasks of one `add_many`: mostly tiny ones, in categories that all producers share."""
    if random.random() < 0.15:
        return processes(random, name, lease)
    if random.random() < 0.04:
        return limited(random, name, lease)
    if random.random() < 0.1:
        return shared(random, name, lease)
    return _in_lines(random, name, lease)


def _in_lines(random, name, lease):
    kind = random.choices(["line", "held", "wide", "own"], [70, 10, 10, 10])[0]
    category = {"line": f"line:{random.randrange(12)}", "held": f"held:{random.randrange(3)}"}
    tasks = []
    for number in range(random.choice([1, 1, 2, 5, 10, 40])):
        task = _task(random, f"{name}.{number}", lease, depth=0, endless=kind == "held")
        task["run_category"] = f"own:{name}.{number}" if kind == "own" else category.get(kind, kind)
        if kind == "line" and random.random() < 0.1:
            task["priority"] = random.choice([-1, 1, 2])
        tasks.append(task)
    return tasks


def limited(random, name, lease):
    """More tasks than an allowance has room for: in many categories of a family, or in a burst."""
    is_metered, tenant = random.random() < 0.4, random.randrange(2)
    tasks = []
    for number in range(20 if is_metered else 8):
        task = _task(random, f"{name}.{number}", lease, depth=2, endless=False)
        task["run_category"] = f"metered:{tenant}" if is_metered else f"tenant{tenant}:{number}"
        if is_metered and task["model"] in SERVICES:
            task["model"] = "plain"  # A command does not note the time of its start.
        if not is_metered and task["model"] != "ledger":
            task["payload"].setdefault("seconds", 0.04)
        tasks.append(task)
    return tasks


def slow(random, name, lease):
    """Keeps every worker inside a task, where a broken safeguard soon shows."""
    payload = {"name": name, "seconds": random.uniform(0.1, 0.3)}
    category = f"line:{random.randrange(4)}"
    return [{"model": "plain", "payload": payload, "run_category": category, "max_executions": 0}]


def failing(random, name, lease):
    """Every trial fails, each in a category of its own and with a large error."""
    return [
        {
            "model": "plain",
            "payload": {"name": f"{name}.{number}", "raises": 1, "error_size": 2000},
            "run_category": f"own:{name}.{number}",
            "max_executions": 1,
        }
        for number in range(20)
    ]


def shared(random, name, lease):
    """Waiting tasks in shared workers, among neighbours that hang, block the loop and crash."""
    payload = {"name": name, "seconds": round(random.uniform(0, 0.1), 2)}
    task = {"model": random.choice(["plain", "awaiting"]), "payload": payload}
    task["run_category"] = f"line:1{random.randrange(20)}"
    task["max_executions"] = random.choice([1, 3, 3, 0])
    trouble = random.random()
    if trouble < 0.02:
        payload["hangs"], task["timeout"] = 1, 0.5
    elif trouble < 0.03:
        task["model"], payload["blocks_loop"] = "awaiting", True
        payload["hangs"], task["timeout"] = 1, 0.5
    elif trouble < 0.04:
        task["model"], payload["blocks_loop"], payload["seconds"] = "awaiting", True, 1
    elif trouble < 0.05:
        payload["exits"] = random.choice([1, 2])
    elif trouble < 0.06:  # It ends by itself, soon after its worker has been retired.
        payload["seconds"], task["timeout"], task["max_executions"] = 0.6, 0.3, 1
    return [task]


def processes(random, name, lease):
    """Each races its signal with a wait that soon times out, and then waits without a timeout."""
    payload = {"name": name, "call": random.uniform(0, 0.03), "patience": random.uniform(0, 0.1)}
    payload["raises"] = random.random() < 0.1
    # How many adds later its signal is sent, where -1 is before its own.
    payload["signal"] = {"after": random.choice([-1, 0, 3, 9, 40]), "sql": random.random() < 0.5}
    task = {"model": random.choice(PROCESS_MODELS), "payload": payload, "max_executions": 0}
    return [task | {"run_category": f"line:{random.randrange(20, 40)}"}]


WORKLOADS = {
    "processes": processes,
    "mixed": mixed,
    "limited": limited,
    "shared": shared,
    "slow": slow,
    "failing": failing,
}


def family(task):
    """The task and all that it is going to add."""
    yield task
    for child in task["payload"].get("children", ()):
        yield from family(child)


def lengthen(random, tasks, mean):
    """Make the instant ones among these tasks wait, so that all take about `mean` seconds."""
    members = [member for root in tasks for member in family(root)]
    for task in members:
        if task["model"] in ("plain", "awaiting", "parent") and "timeout" not in task:
            seconds = random.uniform(0.5, 1.5) * mean / len(members)
            task["payload"].setdefault("seconds", round(seconds, 2))


def _task(random, name, lease, depth, endless):
    """An `endless` task succeeds in the end, as it must where a final error holds its category."""
    payload = {"name": name}
    task = {"model": "plain", "payload": payload}
    task["max_executions"] = 0 if endless else random.choices([1, 3, 10, 0], [1, 29, 50, 20])[0]
    shape = random.random()
    if shape < (0.01, 0.1, 0)[depth]:
        task["model"] = "parent"
        task["break_on_child_fail"] = not endless and random.random() < 0.3
        payload["children"] = [
            _child(random, f"{name}/{number}", lease, depth + 1, endless)
            for number in range(random.randrange(10))
        ]
    elif shape > 0.985:
        # Only a timeout frees a worker whose own connection has gone silent.
        task["model"], task["timeout"] = "ledger", 2 * lease
    elif shape > 0.85:
        task["model"] = "awaiting"
    elif shape > 0.78:
        return _command(random, task)
    trouble = random.random()
    if trouble < 0.01:
        # On SQLite a transactional task keeps everyone else waiting.
        payload["seconds"] = round(random.uniform(0, 0.05 if task["model"] == "ledger" else 0.2), 2)
    elif trouble < 0.02:
        payload["raises"] = random.choice([1, 1, 2, 3])
    elif trouble < 0.0201:
        payload["exits"] = 1
    elif trouble < 0.0202:
        payload["hangs"], task["timeout"] = 1, 0.5
    elif trouble < 0.0203 and task["model"] == "plain":
        payload["seconds"] = 1.5 * lease
    elif trouble > 0.99:
        payload["forks"] = True
    elif trouble > 0.98:
        payload["leaves_thread"] = True
    elif trouble > 0.97 and not endless:
        # Not in a held category: the rest of a batch has run by the time of the refusal.
        payload["unstorable"] = 1 if trouble > 0.973 else 3
    return task


def _command(random, task):
    task["model"], payload = random.choice(["command", "resident"]), task["payload"]
    payload["beats"] = random.choice([0, 0, 1, 5])
    trouble = random.random()
    if trouble < 0.1:
        payload["raises"] = random.choice([1, 2])
    elif trouble < 0.11:
        payload["hangs"], task["timeout"] = 1, 0.5
    return task


def _child(random, name, lease, depth, endless):
    child = _task(random, name, lease, depth, endless)
    if random.random() < 0.2:
        child["run_category"] = f"side:{random.randrange(3)}"
    return child
