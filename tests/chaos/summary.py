"""A run's figures and verdict, as text."""

from collections import Counter

from tests.chaos.checker import CHECKS, is_repeated
from tests.chaos.evidence import CLEANUP
from tests.chaos.workload import PROCESS_MODELS, SERVICES

_SHOWN = 5
_INTERRUPTIONS = ("Interrupted", "WorkerDied")


def summary(timeline, violations):
    evidence, tasks = timeline.evidence, timeline.tasks.values()
    repeats = Counter(s.worker for s in timeline.starts if s.step != CLEANUP and is_repeated(s))
    refused = sum(call.ids is None for call in timeline.calls.values())
    interrupted = sum(failure.error_type in _INTERRUPTIONS for failure in evidence.history)
    cut_short = sum(s.error_type in _INTERRUPTIONS and not s.ending for s in timeline.starts)
    figures = {
        "Seed": evidence.options.seed,
        "Database": evidence.options.database,
        "Workload": evidence.options.workload,
        "Duration": f"{evidence.seconds:.0f} s",
        "Faults": _counted(evidence.faults),
        "Tasks": _counted(Counter(task.row.status for task in tasks)),
        "With checkpoints": f"{sum(task.row.model in PROCESS_MODELS for task in tasks):,}",
        "In trees": f"{sum(bool(task.parent or task.children) for task in tasks):,}",
        "Debounced keys": f"{len(timeline.debounced):,}",
        "Ticks fired": f"{len(evidence.ticks):,}",
        "Ledger entries": f"{len(evidence.ledger):,}",
        "Events delivered": f"{len(evidence.delivered):,}" if evidence.delivered else "no broker",
        "Stray writes": _counted(Counter(kind for _, kind, _ in timeline.strays)),
        "Adds": f"{len(timeline.calls):,}, of which {refused:,} raised",
        "Starts": f"{len(timeline.starts):,}",
        "In shared workers": f"{sum(start.is_shared for start in timeline.starts):,}",
        "By commands": f"{sum(start.task.row.model in SERVICES for start in timeline.starts):,}",
        "Interrupted trials": f"{interrupted:,}, of which {cut_short:,} in the service's code",
        "Failed trials": _counted(Counter(failure.error_type for failure in evidence.history)),
        "Repeated successes": f"{repeats.total():,}, at most {max(repeats.values(), default=0)}"
        " at a time",
        "Recoveries": _listed(evidence.events),
        "Levels": f"\n{'':<24}".join(map(str, evidence.levels)) or "the run is too short to tell",
    }
    lines = [f"{name:<24}{value}" for name, value in figures.items()] + [""]
    for check in CHECKS:
        findings = violations.get(check.__name__, [])
        verdict = f"{len(findings):,} VIOLATIONS" if findings else "ok"
        lines.append(f"{check.__name__.replace('_', ' '):<24}{verdict}")
        lines += [f"    {finding}" for finding in findings[:_SHOWN]]
    return "\n".join(lines)


def _counted(counter):
    return f"{counter.total():,}: {_listed(counter)}" if counter else "0"


def _listed(counter):
    return ", ".join(f"{name.replace('_', ' ')} {n:,}" for name, n in counter.most_common())
