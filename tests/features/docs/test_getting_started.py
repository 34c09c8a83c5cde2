import pytest

from tests.support.manual import blocks, run_console, save_files, stale_excerpts


@pytest.mark.parametrize("page", ["django.md", "fastapi.md", "php.md"])
def test_a_page_quotes_its_example_as_it_is(page):
    assert stale_excerpts(page) == []


@pytest.mark.any_database
def test_getting_started_runs_from_top_to_bottom(project):
    page = "getting-started.md"
    save_files(project, page)

    for block in blocks(page, language="console"):
        run_console(project, block)
