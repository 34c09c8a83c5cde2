"""Lays out one task for `queue show`."""

from datetime import datetime
from textwrap import indent

from rich.console import RenderableType
from rich.text import Text
from rich.tree import Tree

from queued.cli.tables import Column, status_text, table, text
from queued.cli.trails import audit_table
from queued.domain.task import TaskRecord, Trial
from queued.formatting import counted, first_line, log_line, relative, utc
from queued.payloads.exact_numbers import dumps
from queued.reports.types import Checkpoint, LogLine, OldPayload, Progress, TaskDetails, TreeNode

_ONE_LINE = 60
_LONGEST_VALUE = 10_000
_TRIALS_SHOWN = 20
_LINES_SHOWN = 10
_CHECKPOINTS_SHOWN = 50


def describe(details: TaskDetails) -> list[RenderableType]:
    task = details.task
    parts: list[RenderableType] = [
        Text.assemble(
            text(f"Task {task.id}", "bold"), "  ", text(task.model), "  ", status_text(task.status)
        ),
        *(
            Text.assemble(text(f"{label:14}", "dim"), value)
            for label, value in _facts(details).items()
            if value
        ),
    ]
    sections = {
        "Old payloads": _old_payloads(details.old_payloads),
        "Checkpoints": _timeline(details.checkpoints, is_final=task.final),
        "History": _history(details.history),
        "Error": _error(task) if task.status != "Complete" or task.result_lost else None,
        "Log": _log(task.id, details.log),
        "Audit trail": audit_table(details.audit) if details.audit else None,
        "Tree": _tree(details.tree) if details.tree.children else None,
    }
    for title, section in sections.items():
        if section is not None:
            parts += [text(""), text(title, "bold"), section]
    return parts


def _facts(details: TaskDetails) -> dict[str, Text | None]:
    task = details.task
    waiting = details.waiting_for
    limit = f" (max_executions {task.max_executions})" if task.max_executions is not None else ""
    spent = "; no more unless you retry it" if task.status == "Error" and task.final else ""
    flags = [name for name in ("child_failed", "break_on_child_fail") if getattr(task, name)]
    facts = {
        "Cancel": details.stopping and "requested; its processor has yet to stop it",
        "Blocks": details.blocking(),
        "Progress": details.progress and _progress(details.progress),
        "Category": task.run_category,
        "Priority": task.priority,
        "Trials": f"{task.number_of_trials}{limit}{spent}",
        "Timeout": task.timeout and f"{task.timeout:g}s",
        "Shared": details.sharing(),
        "Unique key": task.unique_key,
        "Old id": details.origin(),
        "Ancestors": " > ".join(map(str, details.ancestors)),
        "Flags": ", ".join(flags),
        "Processor": task.processor_id,
        "Added": _when(task.created),
        "Not before": not (waiting and waiting.signal) and _when(task.run_at),
        "Deadline": _when(task.deadline),
        "First start": task.first_processed != task.last_processed and _when(task.first_processed),
        "Started": _when(task.last_processed),
        "Finished": _when(task.finished),
    }
    return {
        "Waiting": text(waiting.message, "yellow") if waiting else None,
        **{label: text(value) for label, value in facts.items() if value},
        "Payload": _document(task.payload),
        "Meta data": _document(task.meta_data) if task.meta_data else None,
        "Result": None if task.result is None else _document(task.result),
    }


def _when(instant: datetime | None) -> str:
    return f"{utc(instant)} ({relative(instant)})" if instant else ""


def _document(value: object) -> Text:
    shown = dumps(value, ensure_ascii=False)
    if len(shown) > _LONGEST_VALUE:
        shown = f"{shown[:_LONGEST_VALUE]}… (cut short; --json has it all)"
    elif len(shown) > _ONE_LINE:
        shown = indent(dumps(value, ensure_ascii=False, indent=2), " " * 14).lstrip()
    return text(shown, lines=True)


def _old_payloads(edits: list[OldPayload]) -> Text | None:
    lines = []
    for each in edits:
        lines += [
            text(f"Until {_when(each.edited)}", "dim"),
            Text(" " * 14) + _document(each.payload),
        ]
    return Text("\n").join(lines) if lines else None


def _progress(progress: Progress) -> str:
    done, total = (f"{number or 0:,.12g}" for number in (progress.done, progress.total))
    return f"{done} of {total} ({progress.done / progress.total:.0%})" if progress.total else done


def _timeline(checkpoints: list[Checkpoint], *, is_final: bool) -> RenderableType | None:
    if not checkpoints:
        return None
    columns: list[Column | str] = [
        Column("Started", is_exact=True),
        Column("Took", is_number=True),
        "Kind",
        "Name",
        Column("Outcome", shrinks=True),
    ]
    rows = [
        (utc(each.started), each.took(), each.kind, each.name, each.outcome(is_final))
        for each in checkpoints[-_CHECKPOINTS_SHOWN:]
    ]
    if earlier := len(checkpoints) - len(rows):
        rows.insert(0, ("…", "", "", "", f"{earlier:,} earlier, which --json shows"))
    return table(columns, rows)


def _history(trials: list[Trial]) -> RenderableType | None:
    if not trials:
        return None
    columns: list[Column | str] = [
        Column("Trial", is_number=True),
        "Step",
        Column("Ended", is_exact=True),
        Column("Processor", is_optional=True),
    ]
    has_hooks = any(trial.step != "run" for trial in trials)
    rows = [
        (
            trial.trial,
            trial.step if has_hooks else "",
            utc(trial.ended),
            trial.processor_id or "",
            f"{trial.error_type}: {first_line(trial.error)}",
        )
        for trial in trials[-_TRIALS_SHOWN:]
    ]
    if earlier := len(trials) - len(rows):
        rows.insert(0, ("…", "", "", "", f"{earlier:,} earlier, which --json shows"))  # type: ignore[arg-type]
    return table([*columns, Column("Error", shrinks=True)], rows)


def _log(task_id: int, lines: list[LogLine]) -> Text | None:
    shown = [text(log_line(e.at, e.level, e.text), lines=True) for e in lines[-_LINES_SHOWN:]]
    if len(lines) > len(shown):
        shown.insert(0, text(f"… earlier lines: queue logs {task_id}", "dim"))
    return Text("\n").join(shown) if shown else None


def _error(task: TaskRecord) -> Text | None:
    if not (task.error_type or task.error):
        return None
    return text(f"{task.error_type or 'Error'}: {str(task.error or '').rstrip()}", lines=True)


def _tree(node: TreeNode, category: str | None = None) -> Tree:
    label = Text.assemble(f"{node.id} ", text(node.model), " ", status_text(node.status))
    if category not in (None, node.run_category):
        label += text(f" in {node.run_category}")
    if node.progress:
        label += text(f"  {_progress(node.progress)}")
    if total := sum(node.child_counts.values()):
        counts = ", ".join(f"{n:,} {status}" for status, n in node.child_counts.items() if n)
        label += text(f"  {counted(total, 'child', 'children')}: {counts}", "dim")
    tree = Tree(label, guide_style="dim")
    tree.children = [_tree(child, node.run_category) for child in node.children]
    if hidden := total - len(node.children):
        tree.add(text(f"… {hidden:,} more: queue list --parent {node.id}", "dim"))
    return tree
