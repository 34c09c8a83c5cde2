"""Every module and top-level class of the package says what it does."""

import ast

from tests.support.project import REPOSITORY
from tests.support.syntax import parse


def undocumented(source):
    module = parse(source)
    classes = [node for node in module.body if isinstance(node, ast.ClassDef)]
    return [
        getattr(node, "name", "the module")
        for node in [module, *classes]
        if not ast.get_docstring(node)
    ]


def test_every_module_and_top_level_class_has_a_docstring():
    files = sorted((REPOSITORY / "queued").rglob("*.py"))

    gaps = [
        f"{file.relative_to(REPOSITORY)}: {name}"
        for file in files
        for name in undocumented(file.read_text())
    ]

    assert files
    assert not gaps, "\n".join(gaps)


def test_a_missing_docstring_is_noticed():
    source = 'class Bare: pass\nclass Described:\n    """Does nothing."""'

    assert undocumented(source) == ["the module", "Bare"]
