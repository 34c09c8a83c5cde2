"""The README's example runs, and the manual hangs together."""

import re

import pytest

from tests.support.manual import blocks, run_console, save_files
from tests.support.project import REPOSITORY

README = REPOSITORY / "README.md"
PAGES = sorted((REPOSITORY / "docs").glob("*.md"))


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.any_database
def test_the_first_task_runs(project):
    save_files(project, "../README.md")

    [commands] = blocks("../README.md", language="console")
    run_console(project, commands)

    assert '"labels/7.pdf"' in project.run("show", 1).stdout


def test_the_readme_links_to_every_page():
    assert {REPOSITORY / target for target, _ in links(README)} >= set(PAGES)


def test_the_overview_links_to_every_page():
    overview = REPOSITORY / "docs" / "index.md"

    assert {overview.parent / target for target, _ in links(overview)} >= set(PAGES) - {overview}


@pytest.mark.parametrize(
    "page", [README, REPOSITORY / "CHANGELOG.md", *PAGES], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), f"{target}#{anchor}"
