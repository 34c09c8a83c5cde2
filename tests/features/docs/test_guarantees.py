"""The manual names tests and checks that exist."""

import re

from tests.chaos.checker import CHECKS
from tests.support.project import REPOSITORY

PAGE = (REPOSITORY / "docs" / "guarantees.md").read_text()


def test_its_commands_name_tests_that_exist():
    paths = " ".join(re.findall(r'make test ARGS="(.*?)"', PAGE)).split()

    assert paths
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []


def test_it_lists_the_checks_of_the_chaos_run():
    page = (REPOSITORY / "docs" / "contributing.md").read_text()
    table = page.partition("| Check |")[2].partition("\n\n")[0]

    listed = re.findall(r"^\| (.*?) \|", table, re.MULTILINE)

    assert listed == [check.__name__.replace("_", " ") for check in CHECKS]
