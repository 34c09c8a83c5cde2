"""Fails if files of the package import each other in a circle.

Imports inside functions and under TYPE_CHECKING count. import-linter's own check compares whole
folders, which would also forbid two folders from using unrelated files of each other.
"""

import sys
from graphlib import CycleError, TopologicalSorter

import grimp

# These pairs only name each other's types, and never import each other when they run.
ONLY_FOR_TYPES = [
    ("queued.django", "queued.django.backend"),
    ("queued.store.backends.mysql.notifier", "queued.store.backends.mysql.backend"),
    ("queued.store.backends.mysql.session", "queued.store.backends.mysql.backend"),
    ("queued.store.session", "queued.store.backends.base"),
]

graph = grimp.build_graph("queued", cache_dir=None)
for importer, imported in ONLY_FOR_TYPES:
    graph.remove_import(importer=importer, imported=imported)
importers = {name: graph.find_modules_that_directly_import(name) for name in graph.modules}
try:
    TopologicalSorter(importers).prepare()
except CycleError as error:
    sys.exit(f"Each of these files imports the next: {', '.join(error.args[1])}")
