"""The rules of trees in memory, written for plainness. It shares no code with the store."""

from dataclasses import dataclass, field

RUN, HOOK, CLEANUP = "run", "child_tasks_completed", "cleanup"


@dataclass(eq=False)
class Node:
    id: int
    hooked: bool
    category: str
    priority: int
    max_executions: int
    breaks: bool
    parent: "Node | None" = field(default=None, repr=False)
    children: "list[Node]" = field(default_factory=list, repr=False)

    status: str = "Pending"
    # The step that is due or running: none while it waits for children, and none at the end.
    step: str | None = RUN
    is_trial: bool = True
    delayed: bool = False
    running: bool = False
    stopping: bool = False
    started: bool = False
    executed: bool = False
    hook_is_owed: bool = False
    child_failed: bool = False
    outdated: bool = False  # a child was retried after it had ended
    trials: int = 0
    forgiven: int = 0
    cleanup_starts: int = 0

    @property
    def final(self):
        return self.status in ("Complete", "Cancelled", "Error") and not self.delayed

    @property
    def depth(self):
        return self.parent.depth + 1 if self.parent else 0

    @property
    def place(self):
        at_home = self.parent and self.parent.category == self.category
        return self.parent.place if at_home else self.id

    @property
    def has_open_child(self):
        return any(not child.final for child in self.children)

    @property
    def is_all_complete(self):
        tree = (self, *self.descendants())
        return all(each.status == "Complete" and not each.outdated for each in tree)

    def descendants(self):
        for child in self.children:
            yield child
            yield from child.descendants()


class Model:
    def __init__(self):
        self.nodes = {}

    def add(self, spec, parent=None):
        inherited = (parent.category, parent.priority) if parent else ("default", 0)
        node = Node(
            id=len(self.nodes) + 1,
            hooked=spec["model"] == "hooked",
            category=spec.get("run_category", inherited[0]),
            priority=spec.get("priority", inherited[1]),
            max_executions=spec["max_executions"],
            breaks=spec["break_on_child_fail"],
            parent=parent,
        )
        self.nodes[node.id] = node
        if parent:
            parent.children.append(node)

    def head(self, category):
        """What may start next in the category."""
        line = [node for node in self.nodes.values() if node.category == category]
        if any(node.running for node in line):
            return None
        ready = [
            node
            for node in line
            if node.step and not node.delayed and not (node.step == HOOK and node.has_open_child)
        ]
        return min(ready, key=lambda n: (-n.priority, n.place, -n.depth, n.id), default=None)

    def start(self, node):
        node.running = True
        if node.step == CLEANUP:
            node.cleanup_starts += 1
        else:
            node.status, node.started = "Processing", True
            node.trials += node.is_trial

    def finish(self, node, outcome, children=()):
        """`outcome` is one of: return, raise, fail, snooze, interrupt."""
        node.running = False
        is_last = 0 < node.max_executions <= node.trials - node.forgiven
        if node.step == CLEANUP:
            node.step = CLEANUP if outcome == "interrupt" and node.cleanup_starts < 3 else None
        elif outcome == "return":
            self._succeed(node, children)
        elif node.stopping:
            self._end(node, "Cancelled")
        elif outcome == "snooze":
            node.status, node.delayed = "Pending", True
            node.trials -= node.is_trial
        elif outcome == "fail" or is_last:
            self._end(node, "Error")
        elif outcome == "interrupt":
            node.status, node.is_trial = "Pending", True
        else:
            node.status, node.is_trial, node.delayed = "Error", True, True

    def make_due(self):
        for node in self.nodes.values():
            if node.delayed:
                node.status, node.delayed = "Pending", False

    def cancel(self, node):
        self._cancel([node])

    def expire(self, node):
        self._end(node, "Error")

    def retry(self, node):
        """Of a final task that failed, or has a descendant that did."""
        replayed = [
            each
            for each in (node, *node.descendants())
            if (each.final or each.status == "Error") and not each.is_all_complete
        ]
        for each in replayed:
            each.status, each.delayed, each.is_trial = "Pending", False, True
            each.step, each.forgiven = HOOK if each.executed else RUN, each.trials
        if node.parent and node.parent.final:
            node.parent.outdated = True
        for each in replayed:
            each.outdated = False
            if each.has_open_child:
                each.status, each.step = "Processing", None
            for parent in filter(None, (each, each.parent)):
                failed = (c for c in parent.children if c.final and c.status != "Complete")
                parent.child_failed = any(failed)

    def _succeed(self, node, children):
        if node.step == RUN or children:
            node.hook_is_owed = node.hooked and node.step == RUN
        is_done = not children and (node.step == HOOK or not node.hooked)
        node.executed, node.step = True, None
        for spec in children:
            self.add(spec, node)
        if is_done:
            self._end(node, "Complete")
        elif node.stopping:
            self._end(node, "Cancelled")
        else:
            self._move_on(node)

    def _move_on(self, parent):
        if parent.step is None and not parent.has_open_child:
            if parent.hook_is_owed:
                parent.step, parent.is_trial = HOOK, False
            else:
                self._end(parent, "Complete")

    def _cancel(self, nodes):
        at_rest = [node for node in nodes if not node.running]
        for node in nodes:
            node.stopping = node.running
        for node in at_rest:
            self._make_final(node, "Cancelled")
        for node in at_rest:
            self._spread(node)

    def _end(self, node, status):
        self._make_final(node, status)
        self._spread(node)

    def _make_final(self, node, status):
        node.status, node.delayed, node.stopping = status, False, False
        node.step, node.cleanup_starts = CLEANUP if node.hooked and node.started else None, 0

    def _spread(self, node):
        failed, parent = node.status != "Complete", node.parent
        if failed:
            self._cancel([each for each in node.descendants() if not each.final])
        if parent is None:
            return
        parent.child_failed |= failed
        if parent.final or parent.running:
            return
        if failed and parent.breaks:
            self._end(parent, "Error")
        else:
            self._move_on(parent)
